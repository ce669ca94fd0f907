"""From per-image scores to the figures in a row."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from ompcli.core.results import ClassAccuracy, Row, Spread, Summary

_Z = statistics.NormalDist().inv_cdf(0.975)


def accuracy(scores: Tensor) -> float:
    return scores.double().mean().item()


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return the 95% interval. For scores between 0 and 1, which vary less, it errs wide."""
    centre = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    low, high = ((centre + side * half) / (1 + _Z**2 / count) for side in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def balanced_accuracy(scores: Tensor, labels: Tensor) -> float:
    """Return the mean of the accuracies of the classes that are present."""
    counts = labels.bincount()
    return (labels.bincount(scores.double()) / counts)[counts > 0].mean().item()


def is_near_chance(share: float, count: int, classes: int) -> bool:
    """Whether an accuracy is below chance, or above it by little or by no more than luck gives."""
    chance = 1 / classes
    luck = 2.5 * math.sqrt(chance * (1 - chance) / count)
    # On a few images luck could give anything, and a good accuracy is no sign of a slip.
    return share <= chance + min(max(luck, 0.05), (1 - chance) / 3)


def figures(
    clean: Tensor, robust: Tensor, labels: Tensor, classes: Sequence[str]
) -> dict[str, object]:
    """Return a row's fields that follow from each image's score before and after the attack."""
    counts, count = labels.bincount(minlength=len(classes)), len(labels)
    means = ((labels.bincount(s.double(), len(classes)) / counts).tolist() for s in (clean, robust))
    per_class = (
        ClassAccuracy(label=label, name=name, n=n, clean_accuracy=was, robust_accuracy=now)
        for label, (name, n, was, now) in enumerate(
            zip(classes, counts.tolist(), *means, strict=True)
        )
        if n
    )
    return {
        "n": count,
        "clean_accuracy": accuracy(clean),
        "robust_accuracy": accuracy(robust),
        "interval": wilson_interval(accuracy(robust), count),
        "clean_interval": wilson_interval(accuracy(clean), count),
        "balanced_clean_accuracy": balanced_accuracy(clean, labels),
        "balanced_robust_accuracy": balanced_accuracy(robust, labels),
        "majority_share": int(counts.max()) / count,
        "unbalanced": _is_unbalanced(counts[counts > 0]),
        "per_class": _worst_first(per_class),
    }


def mean_per_class(rows: Sequence[Row]) -> list[ClassAccuracy]:
    """Return each class's accuracy over several paths or runs."""
    found = defaultdict(list)
    for each in (each for row in rows for each in row.per_class):
        found[each.label].append(each)

    def mean(group: list[ClassAccuracy]) -> ClassAccuracy:
        sizes = [each.n for each in group]
        means = {
            name: statistics.fmean([getattr(each, name) for each in group], sizes)
            for name in ("clean_accuracy", "robust_accuracy")
        }
        return group[0].model_copy(update=means | {"n": round(statistics.fmean(sizes))})

    return _worst_first(map(mean, found.values()))


def _worst_first(classes: Iterable[ClassAccuracy]) -> list[ClassAccuracy]:
    return sorted(classes, key=lambda each: (each.robust_accuracy, each.clean_accuracy, each.label))


def _is_unbalanced(counts: Tensor) -> bool:
    """Whether class sizes differ by half, and by more than a draw from even classes would."""
    even, freedom = counts.double().mean(), len(counts) - 1
    chi_square = ((counts - even).square() / even).sum()
    return bool(
        counts.max() > 1.5 * counts.min() and chi_square > freedom + 3 * (2 * freedom) ** 0.5
    )


def spread(values: Sequence[float]) -> Spread:
    deviation = statistics.stdev(values)
    return Spread(mean=statistics.fmean(values), std=deviation, min=min(values), max=max(values))


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """Return the spread over paths, for each model, attack and radius that has several."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.model, row.attack, row.protocol, row.norm, row.eps, row.source_path].append(row)
    return [
        Summary(
            model=model,
            attack=attack,
            protocol=protocol,
            norm=norm,
            eps=eps,
            source_path=source_path,
            paths=len(group),
            clean_accuracy=spread([row.clean_accuracy for row in group]),
            robust_accuracy=spread([row.robust_accuracy for row in group]),
        )
        for (model, attack, protocol, norm, eps, source_path), group in groups.items()
        if len(group) > 1
    ]
