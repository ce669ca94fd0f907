"""Finished results, kept under a hash of everything that could change them."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ompcli.core.devices import device_name
from ompcli.core.errors import OmpError
from ompcli.core.files import cache_folder, write_text
from ompcli.core.results import Row


class _Entry(BaseModel):
    rows: list[Row]
    scores: list[list[float]]


def cache_key(device: torch.device, *inputs: object) -> str:
    """Return the name of these inputs' result, as computed by this code on this device."""
    setting = [_source_digest(), torch.__version__, np.__version__, device_name(device)]
    return hashlib.sha256(json.dumps([*setting, *inputs]).encode()).hexdigest()


def recall(key: str, model: str, data: str) -> list[tuple[Row, Tensor]] | None:
    """Return kept rows under today's names, with their scores. Missing or damaged is None."""
    try:
        entry = _Entry.model_validate_json(_file(key).read_bytes())
    except (OSError, ValidationError):
        return None
    names = {"model": model, "data": data, "kept": True}
    return [
        (row.model_copy(update=names), torch.tensor(scores, dtype=torch.float64))
        for row, scores in zip(entry.rows, entry.scores, strict=True)
    ]


def keep(key: str, rows: list[Row], scores: list[Tensor]) -> None:
    entry = _Entry(rows=rows, scores=[each.tolist() for each in scores])
    with suppress(OSError, OmpError):  # A cache that cannot be written must not cost the result.
        write_text(_file(key), entry.model_dump_json())


def _file(key: str) -> Path:
    return cache_folder() / "results" / f"{key}.json"


@functools.cache
def _source_digest() -> str:
    # The version number would miss a checkout that was edited or pulled.
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
