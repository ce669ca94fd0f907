"""The epochs of a run: validation, the best weights, metrics and the checkpoint."""

import copy
import io
import json
import math
import time
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ompcli.core import distributed
from ompcli.core.draws import seed_stream
from ompcli.core.errors import InputError, OmpError
from ompcli.core.files import write_bytes, write_text
from ompcli.core.progress import Advance, Note, Progress
from ompcli.data.split import Split
from ompcli.training.trainer import Trainer
from ompcli.training.validation import chance_gap, validate

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.jsonl"


@dataclass
class History:
    """What a run has seen so far."""

    metrics: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int = 0
    kept_score: float = -math.inf
    """The best score so far. The kept epoch is the last that is not significantly below it."""
    kept_weights: dict[str, Tensor] = field(default_factory=dict)


def fit(
    trainer: Trainer, validation: Split | None, folder: Path, seed: int, progress: Progress
) -> History:
    """Train from the folder's checkpoint, if it has one. Leave the best weights in the network."""
    net, recipe = trainer.net, trainer.recipe
    history = _restore(trainer, folder / CHECKPOINT)
    first = len(history.metrics)
    if first:
        progress(Note(f"Resuming after epoch {first}"))

    def report(epoch: int, share: float) -> None:
        progress(Advance("training", epoch - first + share, recipe.epochs - first))

    for epoch in range(first, recipe.epochs):
        started = time.perf_counter()
        seed_stream(seed, epoch + 1)
        loss = trainer.epoch(epoch, partial(report, epoch))
        if not math.isfinite(loss) or not get_total_norm(net.parameters()).isfinite():
            raise OmpError(
                f"the loss diverged in epoch {epoch + 1}: start a new run with an --lr below "
                f"{recipe.lr:g}, or a smaller --lambda"
            )
        held_out = None if recipe.is_warming_up(epoch) else validation
        score, figures = validate(trainer, held_out, epoch) if held_out else (0.0, {})
        gap = recipe.standard_errors * chance_gap(score, held_out) if held_out else 0.0
        in_force = epoch + 1 > trainer.defence.in_force_from * recipe.epochs
        if in_force and not recipe.is_warming_up(epoch) and score + gap >= history.kept_score:
            history.kept_epoch, history.kept_score = epoch + 1, max(score, history.kept_score)
            history.kept_weights = copy.deepcopy(net.state_dict())
        line = {"epoch": epoch + 1, "lr": recipe.rate(epoch, 0.5), "loss": loss} | figures
        line |= trainer.defence.measure(net) | {"seconds": time.perf_counter() - started}
        history.metrics.append(line)
        distributed.from_first(partial(_save, trainer, history, folder))
        progress(Note(_describe(line, recipe.epochs)))

    net.load_state_dict(history.kept_weights)
    if not recipe.as_published:
        seed_stream(seed, recipe.epochs + 1)
        trainer.recalibrate(range(net.paths), 2048, history.kept_epoch - 1)
    net.eval()
    return history


def _save(trainer: Trainer, history: History, folder: Path) -> None:
    state = trainer.state() | {"history": vars(history)}
    # Metrics first: a resumed run rewrites any line that the checkpoint lacks.
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in history.metrics))
    torch.save(state, content := io.BytesIO())  # torch would hide a full disk in its own error.
    write_bytes(folder / CHECKPOINT, content.getbuffer())


def _restore(trainer: Trainer, file: Path) -> History:
    state = distributed.from_first(partial(_read, file))
    if state is None:
        return History()
    trainer.restore(state)
    return History(**state["history"])


def _read(file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises whatever the damage leads it to.
        raise InputError(f"{file} is damaged: remove it, and the run starts afresh") from None


def _describe(line: dict[str, float], epochs: int) -> str:
    parts = [f"epoch {line['epoch']:>{len(str(epochs))}}/{epochs}", f"loss {line['loss']:.3f}"]
    for key, label in (("val_accuracy", "validation"), ("val_pgd_accuracy", "under PGD")):
        if key in line:
            parts.append(f"{label} {line[key]:.1%}")
    if left := round((epochs - line["epoch"]) * line["seconds"]):
        parts.append(f"{timedelta(seconds=left)} left")
    return "  ".join(parts)
