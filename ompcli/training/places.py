"""Which folder a run goes to. A run never overwrites another."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ompcli.core.errors import InputError
from ompcli.core.files import check_new_folder, check_writable, remove_leftovers
from ompcli.core.options import flag
from ompcli.store.runs import (
    RECORD,
    RunRecord,
    is_finished,
    last_run,
    read_record,
    remember_run,
    write_record,
)
from ompcli.training.config_file import CONFIG_FILE, write_options
from ompcli.training.history import CHECKPOINT, METRICS
from ompcli.training.plan import default_name
from ompcli.training.tensorboard import EVENTS

RUNS = Path("runs")
_LOCK = ".lock"


def run_to_resume(out: Path | None, chosen: Mapping[str, Any]) -> tuple[Path, RunRecord] | None:
    """Return the run that --resume means, if there is one. Options not given are the run's own."""
    if out:
        candidates = [out]
    elif chosen:
        candidates = list(itertools.takewhile(Path.exists, _numbered(default_name(chosen))))[::-1]
    else:
        candidates = [run] if (run := last_run()) else []
    runs = [(folder, record) for folder in candidates if (record := read_record(folder))]
    for folder, record in runs:
        if not _differences(record, chosen):
            return folder, record
    # A finished run of the same name is another experiment, unless --out points at it.
    if runs and (out or not is_finished(runs[0][0])):
        folder, record = runs[0]
        raise InputError(
            f"{folder} was started with {', '.join(_differences(record, chosen))}: "
            "repeat its options, or give a new --out"
        )
    return None


def check_unused(out: Path) -> None:
    if read_record(out):
        raise InputError(f"{out} holds a run: add --resume to go on with it, or give a new --out")
    check_new_folder(out, "--out")


def new_folder(name: str) -> Path:
    """Make and return runs/NAME, or the first of runs/NAME-2, runs/NAME-3... that is free."""
    check_writable(RUNS)
    folders = _numbered(name)
    while True:
        try:
            (folder := next(folders)).mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other commands from training into the folder. If it is left empty, remove it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another command is training {folder}: wait, or give a new --out"
        ) from None
    try:
        with lock:
            remove_leftovers(folder)
            yield
    finally:
        with suppress(OSError):
            if not (folder / RECORD).exists():
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()


@contextmanager
def starting(folder: Path, record: RunRecord, options: Mapping[str, Any]) -> Iterator[None]:
    """Begin a run in a folder that is held. Undo that if it fails with nothing to resume from."""
    check_unused(folder)  # Again: another command may have come first.
    previous = last_run()
    write_record(folder, record)
    try:
        write_options(folder, options)
        yield
    except Exception:
        if not ((folder / CHECKPOINT).exists() or is_finished(folder)):
            for name in (RECORD, METRICS, CONFIG_FILE):
                (folder / name).unlink(missing_ok=True)
            shutil.rmtree(folder / EVENTS, ignore_errors=True)
            if last_run() == folder:
                remember_run(previous)
        raise


def _numbered(name: str) -> Iterator[Path]:
    yield RUNS / name
    yield from (RUNS / f"{name}-{number}" for number in itertools.count(2))


def _differences(record: RunRecord, chosen: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag(name)} {'unset' if was is None else was} (now {value})"
        for name, value in chosen.items()
        if (was := record.settled.get(name)) != value
    ]
