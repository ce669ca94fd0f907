"""Whether two models differ by more than noise."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ompcli.core.results import Difference

Scores = NDArray[np.float64]
"""[runs, images]: each image's chance of a right answer, for runs that differ only in seed."""


def differences(reference: Scores, others: list[Scores]) -> list[Difference]:
    """Return each model's difference from the reference, with Holm's correction across them."""
    found = [_difference(reference, scores) for scores in others]
    adjusted = 0.0
    for rank, each in enumerate(sorted(found, key=lambda difference: difference.p_value)):
        adjusted = min(1.0, max(adjusted, each.p_value * (len(found) - rank)))
        each.p_value, each.significant = adjusted, adjusted < 0.05
    return found


def _difference(reference: Scores, scores: Scores) -> Difference:
    gaps = scores.mean(0) - reference.mean(0)
    mean = float(gaps.mean())
    p_value, half = _t_test(mean, _squared_error(gaps), len(gaps) - 1)
    test = "paired t"
    if np.isin(gaps, (-1, 0, 1)).all():
        test, wins, changed = "McNemar", int((gaps > 0).sum()), np.count_nonzero(gaps)
        p_value = stats.binomtest(wins, int(changed)).pvalue if changed else 1.0
    # Where there are several seeds, a difference must also stand out from their spread.
    runs = [each.mean(1) for each in (reference, scores) if len(each) > 1]
    if variance := sum(map(_squared_error, runs)):
        freedom = variance**2 / sum(_squared_error(r) ** 2 / (len(r) - 1) for r in runs)  # Welch
        over_seeds, wider = _t_test(mean, variance, freedom)
        test, p_value, half = (
            f"{test}, and t over seeds",
            max(p_value, over_seeds),
            max(half, wider),
        )
    interval = (max(-1.0, mean - half), min(1.0, mean + half))
    return Difference(mean=mean, interval=interval, test=test, p_value=p_value)


def _squared_error(values: Scores) -> float:
    return float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0


def _t_test(mean: float, variance: float, freedom: float) -> tuple[float, float]:
    """Return the two-sided p-value, and half the 95% interval."""
    if freedom < 1:
        return 1.0, math.inf
    if variance == 0:
        return float(mean == 0), 0.0
    error = math.sqrt(variance)
    return 2 * stats.t.sf(abs(mean) / error, freedom), error * stats.t.ppf(0.975, freedom)
