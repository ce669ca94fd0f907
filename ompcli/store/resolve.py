"""Resolves MODEL."""

from dataclasses import replace
from pathlib import Path

from ompcli.errors import InputError
from ompcli.store.authors import load_checkpoint
from ompcli.store.folder import CONFIG, WEIGHTS, load_folder
from ompcli.store.graphs import read_graph_config
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.runs import is_finished, last_run, read_record
from ompcli.store.zoo import DEFAULT_MODEL, zoo_entries


def resolve_any(reference: str | Path | None) -> Model:
    """Load any MODEL, an ONNX file too."""
    if reference is not None and _is_graph(path := Path(reference).expanduser()):
        return OnnxModel(name=str(path), config=read_graph_config(path), file=path)
    return resolve(reference)


def resolve(reference: str | Path | None) -> TorchModel:
    """Load a model folder, a zoo name or an authors' checkpoint. None is the last run."""
    if reference is None:
        return _default_model()
    path = Path(reference).expanduser()
    if _is_graph(path):
        raise InputError(
            f"{path} is an ONNX file, which has no gradients: name the model that it came from, "
            "or give it to ompcli transfer as a target"
        )
    if path.is_file() and path.name in (CONFIG, WEIGHTS):
        path = path.parent
    if path.is_file():
        config, net = load_checkpoint(path)
        return TorchModel(name=str(path), config=config, net=net)
    if path.is_dir():
        return _folder_model(str(path), path)
    zoo = zoo_entries()
    if str(reference) not in zoo:
        raise InputError(
            f"there is no model at '{reference}': name a run folder, one of the OMP authors' "
            f".pth files, or a zoo model ({', '.join(zoo)})"
        )
    return _folder_model(str(reference), zoo[str(reference)])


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
    return TorchModel(
        name=name, config=config, net=net, own_data=record.own_data if record else None
    )


def _default_model() -> TorchModel:
    run = last_run()
    if run is None:
        model = _folder_model(DEFAULT_MODEL, zoo_entries()[DEFAULT_MODEL])
        return replace(model, chosen_as="from the zoo: no run here yet")
    if not run.is_dir():
        raise InputError(f"the last run, {run}, is no longer there: name a model")
    return replace(resolve(run), chosen_as="the last run")
