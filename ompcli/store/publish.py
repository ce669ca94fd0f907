"""ompcli.zoo_push."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from ompcli.core.entries import Figure, Pushed
from ompcli.core.errors import InputError
from ompcli.core.progress import Note, Progress, silent
from ompcli.store.card import model_card, run_figures, with_metadata
from ompcli.store.folder import save_folder
from ompcli.store.hub import SCHEME, explained, parse_repository
from ompcli.store.model import TorchModel
from ompcli.store.resolve import resolve
from ompcli.store.runs import RESULT, read_result
from ompcli.store.zoo import CARD, zoo_folders, zoo_list, zoo_show


def zoo_push(
    model: str | Path, repository: str, *, public: bool = False, progress: Progress = silent
) -> Pushed:
    """Upload a model's config, weights and card to the Hugging Face Hub, and nothing else.

    Args:
        model: As for `attack`, or "all" for every bundled model.
        repository: owner/repo. With "all", the owner alone: each model keeps its name.
        public: Make a new repository public. One that exists keeps its visibility.
        progress: Called with each `Note`.

    Raises:
        InputError: The model may not be shared, or the Hub refuses access.
    """
    from huggingface_hub import HfApi  # Slow to import.

    if model == "all" and not Path("all").exists():
        if not re.fullmatch(r"[\w.-]+", repository):
            raise InputError(f"push all takes an account's name alone, not '{repository}'")
        wanted = {e.name: f"{repository}/{e.name}" for e in zoo_list().models if e.bundled}
    else:
        wanted = {str(model): repository}
    pushed = []
    for reference, place in wanted.items():
        name, revision = parse_repository(place)
        if revision:
            raise InputError(f"push writes to the main branch: drop @{revision}")
        if reference in zoo_folders() and (source := zoo_show(reference).source) and source.url:
            raise _unlicensed(reference)
        loaded = resolve(reference)
        if loaded.is_authors:
            raise _unlicensed(reference)
        progress(Note(f"Pushing {loaded.describe()}"))
        with TemporaryDirectory() as staged, explained(SCHEME + name):
            save_folder(Path(staged), loaded.config, loaded.net, _card(loaded))
            hub = HfApi()
            hub.create_repo(name, private=not public, exist_ok=True)
            hub.upload_folder(repo_id=name, folder_path=staged, commit_message="Upload the model")
        pushed.append(SCHEME + name)
    return Pushed(models=pushed)


def _unlicensed(name: str) -> InputError:
    return InputError(
        f"{name} holds the OMP authors' weights, which state no licence, so they are not "
        "published again: link to their repository"
    )


def _card(model: TorchModel) -> str:
    """Return the folder's card as the user left it, with the Hub's metadata if it lacks any."""
    assert model.folder is not None
    figures: list[Figure] = []
    if model.name in zoo_folders():
        figures = zoo_show(model.name).measured
    elif (model.folder / RESULT).is_file():
        figures = run_figures(read_result(model.folder))
    file = model.folder / CARD
    # A link could lead to any file of this machine. The Hub's cache alone is made of them.
    if not file.is_file() or (file.is_symlink() and not model.name.startswith(SCHEME)):
        return model_card(model.config, figures)
    try:
        return with_metadata(file.read_text(encoding="utf-8-sig"), model.config, figures)
    except ValueError as error:
        raise InputError(
            f"cannot read {file} ({error}): save it as UTF-8, with valid YAML"
        ) from None
