"""Resolves MODEL."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ompcli.archs.libraries import is_foreign
from ompcli.core.errors import InputError, OmpError, did_you_mean
from ompcli.core.files import cache_folder, write_text
from ompcli.store.authors import load_checkpoint
from ompcli.store.external import is_script, load_library_model, load_script_model
from ompcli.store.folder import load_folder
from ompcli.store.graphs import read_graph
from ompcli.store.hub import SCHEME
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.pulling import zoo_pull
from ompcli.store.runs import is_finished, last_run, read_record
from ompcli.store.zoo import CONFIG, DEFAULT_MODEL, WEIGHTS, pulled_folder, zoo_folders


def resolve_any(
    reference: str | Path | None,
    data: str | Path | None = None,
    part: str = "test",
    image_size: int | None = None,
) -> Model:
    """Load any MODEL. Someone else's network may need the data to learn its images' shape."""
    if reference is not None and is_foreign(reference):
        return load_library_model(str(reference), image_size)
    if reference is not None and is_script(reference):
        return load_script_model(str(reference), data, part, image_size)
    graph = reference is not None and _is_graph(path := Path(reference).expanduser())
    model = read_graph(path) if graph else resolve(reference)
    if image_size and model.config.preprocessing.shape[1:] != (image_size, image_size):
        side = model.config.preprocessing.height
        raise InputError(f"{model.name} takes {side}-pixel images: drop --image-size")
    return model


def resolve(reference: str | Path | None) -> TorchModel:
    """Load a model folder, a zoo name, a repository or an authors' file. None is the last run."""
    if reference is None:
        return _default_model()
    name, path = str(reference), Path(reference).expanduser()
    if _is_graph(path):
        raise InputError(f"{path} is an ONNX file: here, name the model that it came from")
    if is_foreign(reference) or is_script(reference):
        raise InputError(
            f"{name} is someone else's network: here, name a model that ompcli trained"
        )
    if path.is_file() and path.name in (CONFIG, WEIGHTS):
        path = path.parent
    if path.is_file():
        config, net = load_checkpoint(path)
        return TorchModel(name=str(path), config=config, net=net)
    if path.is_dir():
        return _folder_model(str(path), path)
    in_account = "OMPCLI_ZOO_OWNER" in os.environ and path.name == name
    if not (name.startswith(SCHEME) or name in zoo_folders() or in_account):
        raise InputError(
            f"there is no model at '{name}': {did_you_mean(name, zoo_folders())}Name a run folder, "
            "a model of ompcli zoo list, hf://owner/repo or a file"
        )
    return _folder_model(name, zoo_pull(name).folder)


def remember_source(model: TorchModel) -> None:
    """Note where an exported model lies, which the file itself must not say."""
    with suppress(OSError, OmpError):
        place = model.folder or Path(model.name)
        write_text(_source_note(model.weights_hash()), str(place.resolve()))


def find_source(graph: OnnxModel) -> TorchModel | None:
    """Return the model that one of our exports came from, if it is at hand. Nothing is fetched."""
    if graph.source_hash is None:
        return None
    note, name = _source_note(graph.source_hash), graph.source_name
    places = [Path(note.read_text(encoding="utf-8"))] if note.is_file() else []
    places += [graph.file.parent, Path("runs", name), Path(name), pulled_folder(name)]
    for place in (*([zoo_folders()[name]] if name in zoo_folders() else []), *places):
        with suppress(InputError):
            if place.exists() and (model := resolve(place)).weights_hash() == graph.source_hash:
                return replace(model, name=name) if name in zoo_folders() else model
    return None


def _source_note(weights_hash: str) -> Path:
    return cache_folder() / "exported" / weights_hash


def _is_graph(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and path.is_file()


def _folder_model(name: str, folder: Path) -> TorchModel:
    record = read_record(folder)
    if record and not is_finished(folder):
        raise InputError(
            f"the run {folder} is unfinished: finish it with ompcli train --resume --out {folder}, "
            "or name another model"
        )
    config, net = load_folder(folder)
    own_data = record.own_data if record else None
    return TorchModel(name=name, config=config, net=net, own_data=own_data, folder=folder)


def _default_model() -> TorchModel:
    run = last_run()
    if run is None:
        model = _folder_model(DEFAULT_MODEL, zoo_folders()[DEFAULT_MODEL])
        return replace(model, chosen_as="from the zoo: no run here yet")
    if not run.is_dir():
        raise InputError(f"the last run, {run}, is no longer there: name a model")
    return replace(resolve(run), chosen_as="the last run")
