"""What a run adds to a model folder, and which run was the last."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ompcli.errors import InputError
from ompcli.files import write_text
from ompcli.specs import FORMAT_VERSION
from ompcli.store.folder import CONFIG

RECORD = "run.json"
_LAST_RUN = Path(".ompcli-last-run")


class RunRecord(BaseModel):
    """run.json: what `--resume` holds a command to. It may name paths, so it is never shared."""

    format_version: int = FORMAT_VERSION
    options: dict[str, Any]
    """The options that the user set."""
    settled: dict[str, Any]
    """Every option, with the value that it took."""
    own_data: Path | None
    data_digest: str


def read_record(folder: Path) -> RunRecord | None:
    if not (folder / RECORD).is_file():
        return None
    try:
        return RunRecord.model_validate_json((folder / RECORD).read_bytes())
    except ValidationError:
        raise InputError(f"{folder / RECORD} is damaged: restore it, or remove it") from None


def write_record(folder: Path, record: RunRecord) -> None:
    write_text(folder / RECORD, record.model_dump_json(indent=2) + "\n")


def is_finished(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def remember_run(folder: Path) -> None:
    # A working folder that is read-only is no reason not to train.
    with suppress(OSError):
        write_text(_LAST_RUN, f"{folder}\n")


def last_run() -> Path | None:
    """Return the last run that was started from the working folder."""
    if not _LAST_RUN.is_file():
        return None
    return Path(_LAST_RUN.read_text(encoding="utf-8").removesuffix("\n"))
