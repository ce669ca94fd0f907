"""The one projected-ascent loop. FGSM, PGD and adversarial training are settings of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ompcli.threat import Threat


class Reading(NamedTuple):
    """What an objective says of a batch, per image."""

    loss: Tensor
    """Its gradient is followed."""
    harm: Tensor | None = None
    """Ranks an image's iterates. Needed to keep the worst."""
    settled: Tensor | None = None
    """True where nothing is left to gain: the image is dropped, at this iterate."""


Objective = Callable[[Tensor, Tensor, int], Reading]
"""Takes a batch of points, the rows of the clean images that they belong to, and the step."""


class Ascent(NamedTuple):
    images: Tensor
    blind: Tensor
    """True where the first gradient was zero or not finite."""
    invalid: Tensor
    """True where it was not finite."""


def ascend(
    objective: Objective,
    clean: Tensor,
    start: Tensor,
    threat: Threat,
    step_sizes: Sequence[Tensor | float],
    *,
    keep_worst: bool = False,
    batch_size: int | None = None,
    in_play: Callable[[Tensor], Tensor] | None = None,
    slope: Tensor | None = None,
) -> Ascent:
    """Climb from `start`, and return each image's last iterate or its most harmful one.

    Every step regroups the images still in play into full batches, so a dropped one costs nothing.
    `in_play` may rule out more rows after each step. `slope` is the gradient at `start`, if it is
    known: the start is then not read, and is no candidate.
    """
    count, device = len(clean), clean.device
    points = start.clone()
    worst = start.clone() if keep_worst else points
    most_harm = torch.full((count,), -torch.inf, dtype=torch.float64, device=device)
    blind = torch.zeros(count, dtype=torch.bool, device=device)
    dropped, invalid = torch.zeros_like(blind), torch.zeros_like(blind)
    active = torch.arange(count, device=device)
    # Keeping the worst takes one more reading, of the last iterate, with no step after it.
    for step, size in enumerate([*step_sizes, None] if keep_worst else step_sizes):
        for rows in active.split(batch_size or count):
            batch, harm, settled = points[rows], None, None
            if step == 0 and slope is not None:
                gradient = slope[rows]
            else:
                batch.requires_grad_(size is not None)
                with torch.enable_grad():
                    loss, harm, settled = objective(batch, rows, step)
                    if size is not None:
                        gradient = gradient_of(loss.sum(), batch)
                batch = batch.detach()
            if keep_worst and harm is not None:
                if settled is not None:
                    dropped[rows] = settled
                worse = (harm > most_harm[rows]) | dropped[rows]
                most_harm[rows] = torch.where(worse, harm, most_harm[rows])
                worst[rows] = torch.where(worse[:, None, None, None], batch, worst[rows])
            if size is not None:
                if step == 0:
                    steepest = gradient.abs().flatten(1).amax(1)
                    invalid[rows] = ~steepest.isfinite() & ~dropped[rows]
                    blind[rows] = (invalid[rows] | (steepest == 0)) & ~dropped[rows]
                moved = threat.direction(gradient.nan_to_num(), batch).mul_(size).add_(batch)
                points[rows] = threat.project(moved, clean[rows])
        if keep_worst:
            active = active[in_play(active) & ~dropped[active] if in_play else ~dropped[active]]
            if len(active) == 0:
                break
    return Ascent(worst, blind, invalid)


def gradient_of(loss: Tensor, points: Tensor) -> Tensor:
    """Return the gradient, which is zero for a model that cuts its graph."""
    if not loss.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(loss, points, materialize_grads=True)[0]
