"""The epochs of a run: validation, the best weights, metrics and the checkpoint."""

import copy
import math
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

from torch import Tensor
from torch.nn.utils import get_total_norm

from ompcli.core import distributed
from ompcli.core.draws import seed_stream
from ompcli.core.errors import OmpError
from ompcli.core.progress import Advance, Note, Progress
from ompcli.data.split import Split
from ompcli.training.collapse import recover_if_collapsed
from ompcli.training.history import History, restore_checkpoint, save_checkpoint, save_metrics
from ompcli.training.tensorboard import scalars
from ompcli.training.trainer import Trainer
from ompcli.training.validation import Validated, validate

_GPU_SAVES_EVERY = 15
"""Seconds."""
_LABELS = {
    "val_accuracy": "validation",
    "val_pgd_accuracy": "under PGD",
    "train_accuracy": "training images",
    "train_pgd_accuracy": "under PGD",
}


def fit(
    trainer: Trainer, validation: Split | None, folder: Path, seed: int, progress: Progress
) -> History:
    """Train from the folder's checkpoint, if it has one. Leave the best weights in the network."""
    net, recipe = trainer.net, trainer.recipe
    history = restore_checkpoint(trainer, folder)
    first = len(history.metrics)
    if first:
        progress(Note(f"Resuming after epoch {first}"))

    def report(epoch: int, share: float) -> None:
        progress(Advance("training", epoch - first + share, recipe.epochs - first))

    saved_at = -math.inf
    with scalars(folder, first + 1) as log:
        for epoch in range(first, recipe.epochs):
            started = time.perf_counter()
            seed_stream(seed, epoch + 1)
            loss = trainer.epoch(epoch, partial(report, epoch))
            if not math.isfinite(loss) or not get_total_norm(net.parameters()).isfinite():
                raise OmpError(
                    f"the loss diverged in epoch {epoch + 1}: start a new run with an --lr below "
                    f"{recipe.lr:g}, or a smaller --lambda"
                )
            line = {"epoch": epoch + 1, "lr": recipe.rate(epoch, 0.5), "loss": loss}
            with trainer.average.in_network():
                now = validate(trainer, validation, epoch)
                line |= (now.figures if now else {}) | trainer.defence.measure(net)
                weights = copy.deepcopy(net.state_dict())
            history.metrics.append(line := line | {"seconds": time.perf_counter() - started})
            notes = [Note(_describe(line, recipe.epochs, recipe.radius_share(epoch)))]
            if not (now and recover_if_collapsed(trainer, history, now, epoch, notes.append)):
                _keep_if_good(trainer, history, now, weights, epoch)
            log(line)
            distributed.from_first(partial(save_metrics, history, folder))
            if distributed.from_first(partial(_is_due, trainer, saved_at)):
                distributed.from_first(partial(save_checkpoint, trainer, history, folder))
                saved_at = time.perf_counter()
            for note in notes:
                progress(note)

    if not history.kept_epoch:  # Every epoch that might have been kept had collapsed.
        history.kept_epoch, history.kept_weights = recipe.epochs, net.state_dict()
    net.load_state_dict(history.kept_weights)
    if not recipe.as_published:
        seed_stream(seed, recipe.epochs + 1)
        trainer.recalibrate(range(net.paths), 2048, history.kept_epoch - 1)
    net.eval()
    return history


def _is_due(trainer: Trainer, saved_at: float) -> bool:
    """Whether to write a checkpoint. A GPU may take less time for an epoch than for that."""
    return trainer.device.type != "cuda" or time.perf_counter() - saved_at > _GPU_SAVES_EVERY


def _keep_if_good(
    trainer: Trainer,
    history: History,
    now: Validated | None,
    weights: dict[str, Tensor],
    epoch: int,
) -> None:
    recipe = trainer.recipe
    if recipe.is_warming_up(epoch) or epoch + 1 <= trainer.defence.in_force_from * recipe.epochs:
        return
    score = now.score if now else 0.0
    if not now or score + now.chance_gap >= history.kept_score:
        history.kept_epoch, history.kept_score = epoch + 1, max(score, history.kept_score)
        history.kept_weights = weights


def _describe(line: dict[str, float], epochs: int, radius_share: float) -> str:
    parts = [f"epoch {line['epoch']:>{len(str(epochs))}}/{epochs}", f"loss {line['loss']:.3f}"]
    parts += [f"{label} {line[key]:.1%}" for key, label in _LABELS.items() if key in line]
    if "radius" in line and radius_share < 1:
        parts[-1] += f" at {radius_share:.0%} of --eps"
    if left := round((epochs - line["epoch"]) * line["seconds"]):
        parts.append(f"{timedelta(seconds=left)} left")
    return "  ".join(parts)
