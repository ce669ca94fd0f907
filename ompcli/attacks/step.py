"""The one step of projected gradient ascent. It is tensor code that never waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ompcli.core.rows import Rows
from ompcli.threats.base import Threat


@dataclass(frozen=True)
class Runs(Rows):
    """The state of the ascent: a row for each run. Several runs may attack the same image."""

    row: Tensor
    """The run's number, by which an objective finds its label."""
    clean: Tensor
    eps: Tensor
    """[runs, 1, 1, 1], as are `step_size` and `momentum`."""
    points: Tensor
    step_size: Tensor
    sharpness: Tensor
    """[runs]: the loss's setting, from 1, which pushes all near classes, to the nearest alone."""
    done: Tensor
    """[runs]: whether `best` fools the model, so that nothing is left to gain."""
    gradient: Tensor | None = None
    """At `points`, as is `score`."""
    score: Tensor | None = None
    best: Tensor | None = None
    """The iterate with the highest score, or the first that was done. None: it is not tracked."""
    best_score: Tensor | None = None
    momentum: Tensor | None = None
    """The share of the last move that the next one repeats. None: there is no momentum."""
    previous: Tensor | None = None
    """The iterate before `points`."""

    @staticmethod
    def starting(clean: Tensor, eps: Tensor, start: Tensor) -> "Runs":
        row = torch.arange(len(clean), device=clean.device)
        return Runs(row, clean, eps, start, eps, torch.ones_like(eps).flatten(), row < 0)


class Evaluation(NamedTuple):
    """What an objective says of each run's point."""

    loss: Tensor
    """Its gradient is followed."""
    score: Tensor | None = None
    """Ranks a run's iterates. It and `done` are needed where the best is tracked."""
    done: Tensor | None = None


Objective = Callable[[Tensor, Runs], Evaluation]
"""Takes the points, which require a gradient, and the runs that they belong to."""


def step(runs: Runs, objective: Objective, threat: Threat, *, last: bool = False) -> Runs:
    """Move along the gradient, and evaluate the new points. The `last` need no gradient."""
    return evaluate(move(runs, threat), objective, differentiate=not last)


def move(runs: Runs, threat: Threat) -> Runs:
    assert runs.gradient is not None
    direction = threat.direction(runs.gradient.nan_to_num(), runs.points, runs.eps)
    points = threat.project(runs.points.addcmul(direction, runs.step_size), runs.clean, runs.eps)
    if runs.momentum is None or runs.previous is None:
        return replace(runs, points=points)
    carried = points.lerp(2 * runs.points - runs.previous, runs.momentum)
    return replace(runs, points=threat.project(carried, runs.clean, runs.eps), previous=runs.points)


def evaluate(runs: Runs, objective: Objective, *, differentiate: bool = True) -> Runs:
    with torch.set_grad_enabled(differentiate):
        points = runs.points.detach().requires_grad_(differentiate)
        loss, score, done = objective(points, runs)
        gradient = gradient_of(loss.sum(), points) if differentiate else None
    if runs.best is None or runs.best_score is None:
        return replace(runs, gradient=gradient)
    assert score is not None
    assert done is not None
    better = ((score > runs.best_score) | done) & ~runs.done
    return replace(
        runs,
        gradient=gradient,
        score=score,
        best=torch.where(better[:, None, None, None], runs.points, runs.best),
        best_score=torch.where(better, score, runs.best_score),
        done=runs.done | done,
    )


def gradient_of(loss: Tensor, points: Tensor) -> Tensor:
    """Return the gradient, which is zero for a model that cuts its graph."""
    if not loss.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(loss, points, materialize_grads=True)[0]
