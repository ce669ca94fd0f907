"""Resolves MODEL."""

from dataclasses import replace
from pathlib import Path

from ompcli.errors import InputError
from ompcli.store.authors import load_checkpoint
from ompcli.store.folder import CONFIG, WEIGHTS, load_folder
from ompcli.store.model import Model
from ompcli.store.runs import is_finished, last_run, read_record
from ompcli.store.zoo import DEFAULT_MODEL, zoo_entries


def resolve(reference: str | Path | None) -> Model:
    """Load a model folder, a zoo name or an authors' checkpoint. None is the last run."""
    if reference is None:
        return _default_model()
    path = Path(reference).expanduser()
    if path.is_file() and path.name in (CONFIG, WEIGHTS):
        path = path.parent
    if path.is_file():
        return Model(str(path), *load_checkpoint(path))
    if path.is_dir():
        record = read_record(path)
        if record and not is_finished(path):
            raise InputError(
                f"the run {path} is unfinished: finish it with ompcli train --resume --out {path}, "
                "or name another model"
            )
        return Model(str(path), *load_folder(path), record.own_data if record else None)
    zoo = zoo_entries()
    if str(reference) not in zoo:
        raise InputError(
            f"there is no model at '{reference}': name a run folder, one of the OMP authors' "
            f".pth files, or a zoo model ({', '.join(zoo)})"
        )
    return Model(str(reference), *load_folder(zoo[str(reference)]))


def _default_model() -> Model:
    run = last_run()
    if run is None:
        loaded = load_folder(zoo_entries()[DEFAULT_MODEL])
        return Model(DEFAULT_MODEL, *loaded, chosen_as="from the zoo: no run here yet")
    if not run.is_dir():
        raise InputError(f"the last run, {run}, is no longer there: name a model")
    return replace(resolve(run), chosen_as="the last run")
