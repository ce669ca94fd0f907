"""Finished results, kept under a hash of everything that could change them."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from ompcli.devices import device_name
from ompcli.evaluation.evaluate import Outcome
from ompcli.files import cache_folder, write_text
from ompcli.results import Row


class _Entry(BaseModel):
    rows: list[Row]
    scores: list[list[float]]


def result_file(device: torch.device, *inputs: object) -> Path:
    """Return where the result of these inputs is kept, as computed by this code on this device."""
    setting = [_source_digest(), torch.__version__, np.__version__, device_name(device)]
    key = hashlib.sha256(json.dumps([*setting, *inputs]).encode()).hexdigest()
    return cache_folder() / "results" / f"{key}.json"


def recall(file: Path, model: str, data: str) -> list[Outcome] | None:
    """Return a kept result under today's names. One that is missing or damaged is None."""
    try:
        entry = _Entry.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
    names = {"model": model, "data": data, "kept": True}
    return [
        Outcome(row.model_copy(update=names), torch.tensor(scores, dtype=torch.float64))
        for row, scores in zip(entry.rows, entry.scores, strict=True)
    ]


def keep(file: Path, outcomes: list[Outcome]) -> None:
    entry = _Entry(rows=[o.row for o in outcomes], scores=[o.scores.tolist() for o in outcomes])
    with suppress(OSError):  # A cache that cannot be written must not cost the result.
        write_text(file, entry.model_dump_json())


@functools.cache
def _source_digest() -> str:
    # The version number would miss a checkout that was edited or pulled.
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
