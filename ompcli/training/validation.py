"""The images held out of training, which pick the weights to keep."""

import math
from dataclasses import dataclass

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
_WATCHED = 40
"""Without validation images, so many training images are attacked, to notice a collapse."""


@dataclass(frozen=True)
class Validated:
    """An epoch's figures, of path 0 without noise."""

    score: float
    """What ranks epochs: accuracy, or in adversarial training balanced accuracy under PGD."""
    clean: float
    images: int
    chance_gap: float
    """An earlier epoch must lead by more than this to be kept."""
    figures: dict[str, float]


def hold_out(split: Split, seed: int) -> tuple[Split, Split | None]:
    """Return the images to train on, and a twentieth of the split, at most, to validate on."""
    count = min(_MOST, len(split) // 20)
    if count < _FEWEST:
        return split, None
    held = draw_across_classes(split.labels, count, seed)
    kept = torch.ones(len(split), dtype=torch.bool).index_fill_(0, held, False)
    return split[kept], split[held]


def validate(trainer: Trainer, held_out: Split | None, epoch: int) -> Validated | None:
    """Score the network after an epoch, from 0, unless the score would decide nothing."""
    recipe, adversary = trainer.recipe, trainer.recipe.adversary
    if recipe.as_published or not (held_out or adversary):
        return None
    split = held_out or _some(trainer.split, _WATCHED).to(torch.device("cpu"))
    trainer.recalibrate([0], recipe.calibration_images, epoch)
    selection = select(trainer.net, 0, trainer.device, noise=False)
    (score,) = clean_accuracies(selection.whole.model, split)
    prefix, clean, part = "val" if held_out else "train", score, _some(split, _MOST_ATTACKED)
    figures = {f"{prefix}_accuracy": clean}
    if adversary:
        radius = recipe.radius_share(epoch) * adversary.eps
        spec = default_pgd(radius, steps=10, norm=adversary.norm)
        (outcome,) = evaluate("", selection, part, [spec], 0)
        figures[f"{prefix}_pgd_accuracy"] = outcome.row.robust_accuracy
        figures |= {"radius": radius} if recipe.radius_warmup else {}
        # Balanced, or a network that always names the largest class could win.
        score, clean = outcome.row.balanced_robust_accuracy, outcome.row.balanced_clean_accuracy
    gap = recipe.standard_errors * (score * (1 - score) / len(part)) ** 0.5
    return Validated(score, clean, len(part), gap if held_out else math.inf, figures)


def _some(split: Split, count: int) -> Split:
    return split[draw_across_classes(split.labels, count, 0)]
