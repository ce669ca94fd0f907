"""What a user should know of how the data met the model."""

from collections.abc import Sequence
from pathlib import Path

from ompcli.core.progress import Note
from ompcli.data.classes import is_unnamed
from ompcli.data.split import Split
from ompcli.evaluation.scores import is_near_chance
from ompcli.store.model import Model

_CLASSES_SHOWN = 20


def data_notes(models: Sequence[Model], split: Split, data: str | Path | None) -> list[Note]:
    """Return where the labels came from, and the order of classes that a model did not name."""
    lines = [f"Labels: {split.table}"] if split.table else []
    if not split.is_labelled:
        lines.append(
            f"{data} has no labels, so this measures stability. For accuracy, add --labels FILE."
        )
    order = ", ".join(split.classes[:_CLASSES_SHOWN])
    if len(split.classes) > _CLASSES_SHOWN:
        order += f" and {len(split.classes) - _CLASSES_SHOWN:,} more"
    lines += [
        f"{model.name} does not name its classes, so they are taken in this order: {order}. "
        "--classes FILE gives another."
        for model in models
        if is_unnamed(model.config.classes) and not is_unnamed(split.classes)
    ]
    return [Note(line) for line in lines]


def chance_notes(name: str, accuracy: float, split: Split) -> list[Note]:
    """Return the warning that a model's clean accuracy, as a mean over classes, calls for."""
    if not is_near_chance(accuracy, len(split), len(split.classes)):
        return []
    return [
        Note(
            f"{name} is right on {accuracy:.1%} of a class's clean images on average, where chance "
            f"is {1 / len(split.classes):.1%}. That is nearly always a slip: weights that were not "
            "loaded or trained, a normalisation that is missing (the model gets pixels in 0 to 1), "
            "or labels that count from 1 or are in another order."
        )
    ]
