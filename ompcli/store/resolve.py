"""Resolves MODEL."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ompcli.core.errors import InputError, OmpError, did_you_mean
from ompcli.core.files import cache_folder, write_text
from ompcli.core.options import AttackOptions
from ompcli.store.authors import load_checkpoint
from ompcli.store.folder import OtherConfigError, load_folder
from ompcli.store.forms import SILENT, Given, form_of, given_for
from ompcli.store.graphs import read_graph
from ompcli.store.hub import SCHEME
from ompcli.store.inputs import Images
from ompcli.store.libraries import load_library_model, load_timm_folder
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.pulling import zoo_pull
from ompcli.store.runs import is_finished, last_run, read_record
from ompcli.store.scripts import load_program, load_script
from ompcli.store.transformers import load_transformers
from ompcli.store.zoo import CONFIG, DEFAULT_MODEL, WEIGHTS, pulled_folder, zoo_folders


def resolve_any(
    reference: str | Path | None,
    data: str | Path | None = None,
    part: str = "test",
    image_size: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """Load any MODEL. Someone else's network may need the data, and the `ModelOptions`."""
    options = options or {}
    (given,) = given_for([reference], options)
    return load_model(reference, Images(data, part, image_size, options.get("labels")), given)


def resolve_all(
    references: Sequence[str | Path | None], options: AttackOptions
) -> tuple[list[Model], str | Path | None]:
    """Load models that share the options. Return them, and the data: by default the first's own.

    A reference that comes with several checkpoints is named after each.
    """
    pairs = list(zip(references, given_for(references, options), strict=True))
    images = Images(options["data"], options["split"], options["image_size"], options["labels"])
    models = {}
    # A network that does not say what images it takes needs the data, which the others can name.
    for place in sorted(range(len(pairs)), key=lambda p: form_of(references[p]) in SILENT):
        reference, given = pairs[place]
        models[place] = model = load_model(reference, images, given)
        if given.weights and references.count(reference) > 1:
            models[place] = replace(model, name=f"{model.name} {given.weights}")
        images = replace(images, data=images.data or model.default_data)
    loaded = [models[place] for place in range(len(pairs))]
    return loaded, options["data"] or next((m.default_data for m in loaded if m.default_data), None)


def load_model(reference: str | Path | None, images: Images, given: Given) -> Model:
    form, name = form_of(reference), str(reference)
    if form == "script":
        return load_script(name, images, given)
    if form in ("torchscript", "pt2"):
        return load_program(name, images, given)
    if form in ("timm", "torchvision"):
        return load_library_model(name, images.size, given)
    if form == "onnx":
        return read_graph(Path(name).expanduser(), images, given)
    if form != "folder":
        given.only(name)
        library, _, source = name.partition(":")
        return _saved_by(library, source, name, images.size, given)
    try:
        model = resolve(reference)
    except OtherConfigError as error:
        if error.library is None:
            raise
        given.only(name)
        return _saved_by(error.library, name, name, images.size, given)
    given.only(model.name)
    if images.size and model.config.preprocessing.shape[1:] != (images.size, images.size):
        side = model.config.preprocessing.height
        raise InputError(f"{model.name} takes {side}-pixel images: drop --image-size")
    return model


def _saved_by(library: str, source: str, name: str, image_size: int | None, given: Given) -> Model:
    """Load a folder or a repository of timm or transformers."""
    path, revision = Path(source).expanduser(), ""
    if path.is_file():
        source = str(path.parent)
    elif not path.is_dir():
        source, _, revision = source.removeprefix(SCHEME).partition("@")
    load = load_timm_folder if library == "timm" else load_transformers
    return load(name, source, revision or None, image_size, given)


def resolve(reference: str | Path | None) -> TorchModel:
    """Load a model folder, a zoo name, a repository or an authors' file. None is the last run."""
    if reference is None:
        return _default_model()
    name, path = str(reference), Path(reference).expanduser()
    if form_of(reference) == "onnx":
        raise InputError(f"{path} is an ONNX file: here, name the model that it came from")
    if form_of(reference) != "folder":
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
