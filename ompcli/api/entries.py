"""From outcomes to the cells of a table with a line per model: means over paths and runs."""

import os
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ompcli.core.results import Difference, Entry
from ompcli.core.specs import AttackSpec
from ompcli.evaluation.runner import Outcome
from ompcli.evaluation.scores import mean_per_class, spread, wilson_interval


def entries(
    outcomes: Sequence[Outcome], groups: Sequence[Sequence[str]], test: bool
) -> list[Entry]:
    """Return an entry per attack and group of models. `test` sets each against the first."""
    found: dict[AttackSpec, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        found[outcome.spec][outcome.row.model].append(outcome)
    table = []
    for spec, runs in found.items():
        # A model without gradients meets another attack, and so has a column of its own.
        met = [[runs[name] for name in group] for group in groups if group[0] in runs]
        table += _column(met, spec, test and groups[0][0] in runs)
    return table


def _column(groups: list[list[list[Outcome]]], spec: AttackSpec, test: bool) -> list[Entry]:
    """Return an entry per group under one attack, from outcomes by group, run and path."""
    scores = [
        np.array([np.mean([o.scores.numpy() for o in run], axis=0) for run in group])
        for group in groups
    ]
    gaps: list[Difference | None] = [None] * len(groups)
    if test:
        from ompcli.evaluation.paired import differences  # scipy is slow to import.

        gaps[1:] = differences(scores[0], scores[1:])
    column = []
    for group, runs, gap in zip(groups, scores, gaps, strict=True):
        rows = [outcome.row for run in group for outcome in run]
        names, robust = [run[0].row.model for run in group], float(runs.mean())
        name = names[0] if len(names) == 1 else f"{_common(names)} ({len(names)} seeds)"
        column.append(
            Entry(
                name=rows[0].name or name,
                models=names,
                attack=spec.model_copy(update={"target": rows[0].target}),
                measure=rows[0].measure,
                clean_accuracy=statistics.fmean(row.clean_accuracy for row in rows),
                robust_accuracy=robust,
                balanced_robust_accuracy=statistics.fmean(r.balanced_robust_accuracy for r in rows),
                interval=wilson_interval(robust, rows[0].n),
                reliable=all(row.reliable for row in rows),
                black_box=any(row.is_black_box for row in rows),
                over_seeds=spread(runs.mean(1).tolist()) if len(runs) > 1 else None,
                difference=gap,
                per_class=mean_per_class(rows),
            )
        )
    return column


def _common(names: list[str]) -> str:
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    # A shared folder says nothing of the runs in it.
    return f"{prefix if prefix and not prefix.endswith(os.sep) else names[0]}*"
