"""ompcli.zoo_push."""

import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ompcli.core.entries import Measurement, Pushed, Visibility
from ompcli.core.errors import InputError
from ompcli.core.files import cache_folder, write_text
from ompcli.core.progress import Note, Progress, silent
from ompcli.store.card import model_card, run_figures, with_metadata
from ompcli.store.folder import save_folder
from ompcli.store.hub import SCHEME, explained, parse_repository
from ompcli.store.model import TorchModel
from ompcli.store.resolve import resolve
from ompcli.store.runs import RESULT, read_result
from ompcli.store.weights import file_hashes
from ompcli.store.zoo import CARD, CONFIG, WEIGHTS, zoo_folders, zoo_list, zoo_show

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo


def zoo_push(
    model: str | Path,
    repository: str,
    *,
    public: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Pushed:
    """Upload a model's config, weights and card to the Hugging Face Hub, and nothing else.

    Every repository is checked before the first upload.

    Args:
        model: As for `attack`, or "all" for every bundled model.
        repository: owner/repo. With "all", the owner alone: each model keeps its name.
        public: Make a new repository public, and allow one that is. A private one stays private.
        overwrite: Allow a repository that holds another model, or files that ompcli did not push.
        progress: Called with each `Note`.

    Raises:
        InputError: The model may not be shared, the repository needs `public` or `overwrite`,
            or the Hub refuses access.
    """
    from huggingface_hub import HfApi  # Slow to import.

    if model == "all" and not Path("all").exists():
        if not re.fullmatch(r"[\w.-]+", repository):
            raise InputError(f"push all takes an account's name alone, not '{repository}'")
        wanted = {e.name: f"{repository}/{e.name}" for e in zoo_list().models if e.bundled}
    else:
        wanted = {str(model): repository}
    hub, checked = HfApi(), []
    visibility: dict[str, Visibility] = {}
    with TemporaryDirectory() as scratch:
        for reference, place in wanted.items():
            name, revision = parse_repository(place)
            if revision:
                raise InputError(f"push writes to the main branch: drop @{revision}")
            loaded, staged = _shareable(reference), Path(scratch, name)
            save_folder(staged, loaded.config, loaded.net, _card(loaded))
            existing = _existing(name)
            if existing and not existing.private and not public:
                raise InputError(
                    f"{SCHEME}{name} is public: add --public to publish the model there, "
                    "or name another repository"
                )
            if existing and not overwrite and (fault := _conflict(existing, staged)):
                raise InputError(
                    f"{SCHEME}{name} {fault}: name another repository, or add --overwrite"
                )
            private = existing.private if existing else not public
            visibility[SCHEME + name] = "private" if private else "public"
            checked.append((name, loaded.describe(), staged, existing))
        for name, description, staged, existing in checked:
            progress(Note(f"Pushing {description}"))
            # The Hub refuses either call if someone has changed the repository since the check.
            with explained(SCHEME + name):
                if existing is None:
                    hub.create_repo(name, private=not public)
                hub.upload_folder(
                    repo_id=name,
                    folder_path=staged,
                    commit_message="Upload the model",
                    parent_commit=existing.sha if existing else None,
                )
            with suppress(OSError):
                for file in (CONFIG, CARD):
                    write_text(_receipt(name, file_hashes(staged / file)["git_blob_sha1"]), "")
    return Pushed(models=list(visibility), visibility=visibility)


def _shareable(reference: str) -> TorchModel:
    if reference in zoo_folders() and (source := zoo_show(reference).source) and source.url:
        raise _unlicensed(reference)
    loaded = resolve(reference)
    if loaded.is_authors:
        raise _unlicensed(reference)
    return loaded


def _existing(name: str) -> "ModelInfo | None":
    from huggingface_hub import HfApi, errors

    with explained(SCHEME + name):
        try:
            return HfApi().model_info(name, files_metadata=True)
        except errors.GatedRepoError:  # A kind of the next, though the repository exists.
            raise
        except errors.RepositoryNotFoundError:
            return None


def _conflict(existing: "ModelInfo", staged: Path) -> str | None:
    """Return what a repository holds that the staged files must not replace or be mixed with."""
    theirs = {
        file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id
        for file in existing.siblings or []
        if file.rfilename != ".gitattributes"  # The Hub puts it in every new repository.
    }
    differing = [
        file.name
        for file in sorted(staged.iterdir())
        if file.name in theirs and theirs[file.name] not in file_hashes(file).values()
    ]
    if WEIGHTS in differing:
        return "holds a different model"
    if theirs and WEIGHTS not in theirs:
        return f"holds other files, such as {min(theirs)}"
    for name in differing:
        if not _receipt(existing.id, str(theirs[name])).is_file():
            return f"has a {name} that differs from this one, and was not pushed from here"
    return None


def _receipt(repository: str, git_hash: str) -> Path:
    """Return the file which shows that this content was pushed from here, and so may be updated."""
    return cache_folder() / "pushed" / repository / git_hash


def _unlicensed(name: str) -> InputError:
    return InputError(
        f"{name} holds the OMP authors' weights, which state no licence, so they are not "
        "published again: link to their repository"
    )


def _card(model: TorchModel) -> str:
    """Return the folder's card as the user left it, with the Hub's metadata if it lacks any."""
    assert model.folder is not None
    figures: list[Measurement] = []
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
