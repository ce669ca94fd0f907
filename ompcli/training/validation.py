"""The images held out of training, which pick the weights to keep."""

import torch

from ompcli.attacks.planning import default_pgd
from ompcli.data.split import Split, draw_across_classes
from ompcli.evaluation.clean import clean_accuracies
from ompcli.evaluation.runner import evaluate
from ompcli.models.selection import select
from ompcli.training.trainer import Trainer

_MOST = 1000
_MOST_ATTACKED = 500
_FEWEST = 20
"""Fewer images would choose an epoch by chance, so the last is kept."""


def hold_out(split: Split, seed: int) -> tuple[Split, Split | None]:
    """Return the images to train on, and a twentieth of the split, at most, to validate on."""
    count = min(_MOST, len(split) // 20)
    if count < _FEWEST:
        return split, None
    held = draw_across_classes(split.labels, count, seed)
    kept = torch.ones(len(split), dtype=torch.bool).index_fill_(0, held, False)
    return split[kept], split[held]


def chance_gap(score: float, split: Split) -> float:
    """Return the standard error of a score. An earlier epoch must lead by more to be kept."""
    return (score * (1 - score) / min(len(split), _MOST_ATTACKED)) ** 0.5


def validate(trainer: Trainer, split: Split, epoch: int) -> tuple[float, dict[str, float]]:
    """Return the score that ranks epochs, and the figures to record, of path 0 without noise."""
    trainer.recalibrate([0], trainer.recipe.calibration_images, epoch)
    selection = select(trainer.net, 0, trainer.device, noise=False)
    (clean,) = clean_accuracies(selection.whole.model, split)
    adversary = trainer.recipe.adversary
    if adversary is None:
        return clean, {"val_accuracy": clean}
    part = split[draw_across_classes(split.labels, _MOST_ATTACKED, 0)]
    spec = default_pgd(adversary.eps, steps=10, norm=adversary.norm)
    (outcome,) = evaluate("", selection, part, [spec], 0)
    # Balanced, or a network that always names the largest class could win.
    score = outcome.row.balanced_robust_accuracy
    return score, {"val_accuracy": clean, "val_pgd_accuracy": outcome.row.robust_accuracy}
