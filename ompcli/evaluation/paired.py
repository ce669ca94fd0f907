"""Whether two models differ by more than noise."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from ompcli.core.results import Difference

Scores = NDArray[np.float64]
"""[runs, images]: each image's chance of a right answer, for runs that differ only in seed."""
_ALPHA = 0.05


def differences(reference: Scores, others: list[Scores]) -> list[Difference]:
    """Return each model's difference from the reference, with Holm's correction across them.

    An interval has the level that Holm's method tests its difference at, so the two agree.
    """
    raw = [_difference(reference, scores, _ALPHA).p_value for scores in others]
    found, adjusted, alpha = {}, 0.0, _ALPHA
    for rank, place in enumerate(np.argsort(raw, kind="stable").tolist()):
        if adjusted < _ALPHA:  # The method stops at the first difference that is not significant.
            alpha = _ALPHA / (len(raw) - rank)
        adjusted = min(1.0, max(adjusted, raw[place] * (len(raw) - rank)))
        each = found[place] = _difference(reference, others[place], alpha)
        each.p_value, each.significant = adjusted, adjusted < _ALPHA
    return [found[place] for place in range(len(others))]


def tango_interval(
    wins: int, losses: int, count: int, alpha: float = _ALPHA, *, corrected: bool = True
) -> tuple[float, float]:
    """Return Tango's score interval for a difference of paired proportions.

    Without the continuity correction, it can exclude 0 where McNemar's exact test does not.
    """
    z = stats.norm.isf(alpha / 2)

    def lower(b: int, c: int) -> float:
        gain = b - c - corrected

        def excess(gap: float) -> float:
            # The likeliest share of losses, if the difference is `gap`.
            linear = (2 * count - b + c) * gap - b - c
            root = math.sqrt(max(0, linear**2 + 8 * count * c * gap * (1 - gap)))
            variance = (root - linear) / (2 * count) + gap * (1 - gap)
            return gain - count * gap - z * math.sqrt(count * max(0, variance))

        if gain <= -count:
            return -1.0
        return optimize.brentq(excess, -1, gain / count - 1e-12)

    return lower(wins, losses), -lower(losses, wins)


def _difference(reference: Scores, scores: Scores, alpha: float) -> Difference:
    gaps = scores.mean(0) - reference.mean(0)
    mean = float(gaps.mean())
    if np.isin(gaps, (-1, 0, 1)).all():
        test, wins, losses = "McNemar", int((gaps > 0).sum()), int((gaps < 0).sum())
        p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
        low, high = tango_interval(wins, losses, len(gaps), alpha)
    else:
        test = "paired t"
        p_value, half = _t_test(mean, _squared_error(gaps), len(gaps) - 1, alpha)
        low, high = mean - half, mean + half
    # Where there are several seeds, a difference must also stand out from their spread.
    runs = [each.mean(1) for each in (reference, scores) if len(each) > 1]
    if variance := sum(map(_squared_error, runs)):
        freedom = variance**2 / sum(_squared_error(r) ** 2 / (len(r) - 1) for r in runs)  # Welch
        over_seeds, half = _t_test(mean, variance, freedom, alpha)
        test, p_value = f"{test}, and t over seeds", max(p_value, over_seeds)
        low, high = min(low, mean - half), max(high, mean + half)
    interval = (max(-1.0, low), min(1.0, high))
    return Difference(mean=mean, interval=interval, test=test, p_value=p_value)


def _squared_error(values: Scores) -> float:
    return float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0


def _t_test(mean: float, variance: float, freedom: float, alpha: float) -> tuple[float, float]:
    """Return the two-sided p-value, and half the interval."""
    if freedom < 1:
        return 1.0, math.inf
    if variance == 0:
        return float(mean == 0), 0.0
    error = math.sqrt(variance)
    return 2 * stats.t.sf(abs(mean) / error, freedom), error * stats.t.isf(alpha / 2, freedom)
