"""What a run adds to a model folder, and which run was the last."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ompcli.core.errors import InputError
from ompcli.core.files import write_text
from ompcli.core.results import TrainResult
from ompcli.core.specs import FORMAT_VERSION
from ompcli.store.folder import check_version
from ompcli.store.zoo import CONFIG

RECORD = "run.json"
RESULT = "result.json"
_LAST_RUN = Path(".ompcli-last-run")
_FORMAT_2_BASELINES: dict[str, dict[str, Any]] = {
    "pni": {"attacked_labels": "true"},
    "adv-bnn": {"alpha": 0.01},
    "l2p": {"attacked_labels": "true", "noise_optimiser": "adam"},
}
"""The settings that format 2 did not record, where today's defaults differ."""


class RunRecord(BaseModel):
    """run.json: what `--resume` holds a command to. It may name paths, so it is never shared."""

    format_version: int = FORMAT_VERSION
    options: dict[str, Any]
    """The options that the user set."""
    settled: dict[str, Any]
    """Every option, with the value that it took."""
    defences: dict[str, dict[str, Any]] = {}
    """Each defence's settings, in case a default changes before the run is resumed."""
    own_data: Path | None
    data_digest: str


def read_record(folder: Path) -> RunRecord | None:
    if not (folder / RECORD).is_file():
        return None
    try:
        record = RunRecord.model_validate_json((folder / RECORD).read_bytes())
    except ValidationError:
        raise InputError(f"{folder / RECORD} is damaged: restore it, or remove it") from None
    check_version(record.format_version, folder)
    name = str(record.settled.get("baseline"))
    if record.format_version < 3 and name in _FORMAT_2_BASELINES:
        record.defences = {name: _FORMAT_2_BASELINES[name]}
    if record.format_version == 1:
        # Format 1 had no choice of these, so its runs go on as they began.
        adam = record.settled.get("recipe") == "paper" and record.settled.get("wca")
        record.settled |= {"optimiser": "adam" if adam else "sgd", "activation": "relu"}
        record.settled["omp_fixed"] = False
    return record


def write_record(folder: Path, record: RunRecord) -> None:
    write_text(folder / RECORD, record.model_dump_json(indent=2) + "\n")


def read_result(folder: Path) -> TrainResult:
    try:
        return TrainResult.model_validate_json((folder / RESULT).read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{folder / RESULT} is missing or damaged: restore it") from None


def is_finished(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def remember_run(folder: Path | None) -> None:
    """Make this the last run. None: there has been none."""
    # A working folder that is read-only is no reason not to train.
    with suppress(OSError):
        if folder is None:
            _LAST_RUN.unlink()
        else:
            write_text(_LAST_RUN, f"{folder}\n")


def last_run() -> Path | None:
    """Return the last run that was started from the working folder."""
    if not _LAST_RUN.is_file():
        return None
    return Path(_LAST_RUN.read_text(encoding="utf-8").removesuffix("\n"))
