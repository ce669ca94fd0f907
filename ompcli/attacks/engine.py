"""The loop around the step. It alone waits for results, to drop the runs that are done."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ompcli.attacks.rules import Rule
from ompcli.attacks.step import Objective, Runs, evaluate, move, step
from ompcli.core.devices import padded_size, precise
from ompcli.threats.base import Threat


@dataclass(frozen=True)
class Pace:
    """How often the engine waits for the device, and which batch sizes it gives the step."""

    drop_every: int
    fixed_sizes: bool

    @staticmethod
    def of(device: torch.device) -> "Pace":
        """A CPU drops a run at once. A GPU runs ahead, at the few shapes that it has planned."""
        return Pace(4, True) if device.type == "cuda" else Pace(1, False)


class Ascent(NamedTuple):
    points: Tensor
    steepest: Tensor
    """The largest entry of each run's first gradient. Infinite where the run began done."""


def last_iterate(
    runs: Runs, objective: Objective, threat: Threat, rule: Rule, batch_size: int | None = None
) -> Ascent:
    """Take every step of every run, without ever waiting for the device, as training needs."""
    points, steepest = [], []
    for batch in rule.begin(runs).split(batch_size or len(runs)):
        batch = evaluate(batch, objective) if batch.gradient is None else batch
        steepest.append(_steepest(batch))
        for number in range(rule.steps - 1):
            batch = step(rule.prepare(batch, number), objective, threat)
        points.append(move(rule.prepare(batch, rule.steps - 1), threat).points)
    return Ascent(torch.cat(points), torch.cat(steepest))


def best_iterate(
    runs: Runs,
    objective: Objective,
    threat: Threat,
    rule: Rule,
    batch_size: int,
    pace: Pace,
    *,
    confirm: Callable[[Runs], Tensor] | None = None,
    images: Tensor | None = None,
) -> Ascent:
    """Return each run's best iterate. A run that is done is dropped, and costs nothing more.

    Runs that come with their first gradient do not have their start as a candidate.

    Args:
        confirm: Says whether the `best` of runs that are done still fools the model in float32.
            Those that do not go on.
        images: The number of each run's image. When one run is done, so are the image's others.
    """
    images = runs.row if images is None else images
    fallen = torch.zeros(int(images.max()) + 1, dtype=torch.bool, device=images.device)
    found = torch.empty_like(runs.points)
    lowest = precise(torch.full_like(runs.sharpness, -torch.inf))
    runs = rule.begin(replace(runs, best=runs.points, best_score=lowest))
    count, batches = len(runs), _batches(runs, batch_size, pace)
    if runs.gradient is None:
        batches = [evaluate(batch, objective) for batch in batches]
    steepest = torch.cat([_steepest(batch) for batch in batches])[:count]
    for number in range(rule.steps):
        if number % pace.drop_every == 0 and torch.cat([b.done for b in batches]).any():
            runs = _confirmed(Runs.joined(batches)[:count], confirm)
            fallen[images[runs.row[runs.done]]] = True
            over = fallen[images[runs.row]]
            _collect(found, runs, over)
            if (count := int((~over).sum())) == 0:
                return Ascent(found, steepest)
            batches = _batches(runs[~over], batch_size, pace)
        for place, batch in enumerate(batches):
            last = number == rule.steps - 1
            batches[place] = step(rule.prepare(batch, number), objective, threat, last=last)
    _collect(found, Runs.joined(batches), slice(count))
    return Ascent(found, steepest)


def _batches(runs: Runs, size: int, pace: Pace) -> list[Runs]:
    """Split the runs. For fixed sizes, the last batch is filled up with copies of its last run."""
    *full, last = runs.split(size)
    if pace.fixed_sizes:
        rows = torch.arange(padded_size(len(last), size), device=last.row.device)
        last = last[rows.clamp_max(len(last) - 1)]
    return [*full, last]


def _confirmed(runs: Runs, confirm: Callable[[Runs], Tensor] | None) -> Runs:
    if confirm is None or not runs.done.any():
        return runs
    return replace(runs, done=runs.done.masked_scatter(runs.done, confirm(runs[runs.done])))


def _collect(found: Tensor, runs: Runs, rows: Tensor | slice) -> None:
    assert runs.best is not None
    found[runs.row[rows]] = runs.best[rows]


def _steepest(runs: Runs) -> Tensor:
    assert runs.gradient is not None
    largest = runs.gradient.abs().flatten(1).amax(1)
    return largest.masked_fill(largest.isinf(), torch.nan).masked_fill(runs.done, torch.inf)
