"""Noticing that adversarial training has collapsed, and going on with a stronger adversary.

In catastrophic overfitting (Wong et al., 2020) a network learns to resist the few steps that it is
trained on, and nothing else: within an epoch, accuracy under PGD falls while clean accuracy stays.
"""

from collections.abc import Callable

from ompcli.core.progress import Note
from ompcli.core.results import Row
from ompcli.training.history import History
from ompcli.training.trainer import Trainer
from ompcli.training.validation import Validated

_NEAR_ZERO = 0.1
"""Accuracy under PGD, over clean accuracy."""
_PATIENCE = 2
"""The epochs for which it may stay near zero."""
_FEWEST_RIGHT = 10
"""With fewer images right when clean, none may be left under PGD by chance."""
_ENOUGH_STEPS = 10
"""An adversary of so many steps is not the cause of a collapse."""


def is_near_zero(clean: float, robust: float, images: int) -> bool:
    return clean * images >= _FEWEST_RIGHT and robust < _NEAR_ZERO * clean


def has_no_robustness(row: Row) -> bool:
    """Whether a test figure is near zero, or about what always naming one class would get."""
    right = [each for each in row.per_class if each.clean_accuracy > 0]
    names_one_class = len(right) == 1 < len(row.per_class) and row.n >= 2 * _FEWEST_RIGHT
    robust, chance = row.balanced_robust_accuracy, 1 / max(1, len(row.per_class))
    is_at_chance = robust < min(1.25 * chance, row.balanced_clean_accuracy / 4)
    has_none = (robust == 0 or is_at_chance) and row.n >= _FEWEST_RIGHT
    return (
        names_one_class or has_none or is_near_zero(row.clean_accuracy, row.robust_accuracy, row.n)
    )


def has_dropped(now: Validated, best: float) -> bool:
    """Whether the score has halved, significantly, and by far more than clean accuracy has."""
    is_significant = best - now.score > 3 * (best * (1 - best) / now.images) ** 0.5
    return now.score < min(best / 2, now.clean / 4) and is_significant


def recover_if_collapsed(
    trainer: Trainer, history: History, now: Validated, epoch: int, say: Callable[[Note], None]
) -> bool:
    """Return whether this epoch, from 0, collapsed. If so, set the trainer up for the next."""
    adversary = trainer.recipe.adversary_in(epoch)
    if adversary is None:
        return False
    near_zero = is_near_zero(now.clean, now.score, now.images)
    history.epochs_near_zero = history.epochs_near_zero + 1 if near_zero else 0
    dropped = history.kept_epoch > 0 and has_dropped(now, history.kept_score)
    if not (dropped or history.epochs_near_zero >= _PATIENCE):
        return False
    if adversary.steps >= _ENOUGH_STEPS or epoch + 1 == trainer.recipe.epochs:
        return dropped
    history.recoveries.append(epoch + 1)
    history.fewest_steps, history.epochs_near_zero = 2 * adversary.steps + 1, 0
    trainer.strengthen(history.fewest_steps)
    how = f"with {history.fewest_steps} attack steps in place of {adversary.steps}"
    if dropped:
        trainer.go_back_to(history.kept_weights)
        text = (
            f"Catastrophic overfitting: accuracy under PGD fell from {history.kept_score:.1%} to "
            f"{now.score:.1%}. Going on from the weights of epoch {history.kept_epoch}, {how}"
        )
    else:
        text = f"Accuracy under PGD stays near zero. Going on {how}"
    say(Note(text))
    return True
