"""What a run has seen so far, and the checkpoint that it resumes from."""

import io
import json
import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ompcli.core import distributed
from ompcli.core.errors import InputError
from ompcli.core.files import write_bytes, write_text
from ompcli.training.trainer import Trainer

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.jsonl"


@dataclass
class History:
    metrics: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int = 0
    kept_score: float = -math.inf
    """The best score so far. The kept epoch is the last that is not significantly below it."""
    kept_weights: dict[str, Tensor] = field(default_factory=dict)
    recoveries: list[int] = field(default_factory=list)
    """The epochs, from 1, after which the run went on with a stronger adversary."""
    fewest_steps: int = 1
    """The steps that the adversary takes at least, since the last of these."""
    epochs_near_zero: int = 0
    """How many epochs in a row have had almost no accuracy under PGD."""


def save_metrics(history: History, folder: Path) -> None:
    """They come before the checkpoint: a resumed run rewrites any line that it lacks."""
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in history.metrics))


def save_checkpoint(trainer: Trainer, history: History, folder: Path) -> None:
    state = trainer.state() | {"history": vars(history)}
    torch.save(state, content := io.BytesIO())  # torch would hide a full disk in its own error.
    write_bytes(folder / CHECKPOINT, content.getbuffer())


def restore_checkpoint(trainer: Trainer, folder: Path) -> History:
    """Load the folder's checkpoint into the trainer, if there is one."""
    state = distributed.from_first(partial(_read, folder / CHECKPOINT))
    if state is None:
        return History()
    history = History(**state["history"])
    trainer.restore(state)
    trainer.strengthen(history.fewest_steps)
    return history


def _read(file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises whatever the damage leads it to.
        raise InputError(f"{file} is damaged: remove it, and the run starts afresh") from None
