"""Targeted climbs: an image against one rival class at a time."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.attacks.losses import rescaled
from ompcli.attacks.problem import Problem, Referee

_RIVALS = 9


@dataclass
class Duels:
    """One row for each pair of an image and a rival."""

    rows: Tensor
    """The image's row in the problem."""
    rivals: Tensor
    points: Tensor
    """The best point so far."""
    first: Tensor
    """[duels, members]: the rival's shortfall on the clean image."""
    now: Tensor
    """The same at the best point."""
    played: Tensor
    """A bit for each round that it has been through, on any path."""

    @staticmethod
    def begin(problem: Problem, referee: Referee, rows: Tensor) -> "Duels":
        """Set these images against their nearest rivals."""
        clean, found = (
            problem.target.shortfall(logits[:, rows], problem.labels[rows])
            for logits in (referee.clean_logits, referee.logits)
        )
        nearness = -(clean + found).nan_to_num(posinf=1e30).amin(0)
        nearness.scatter_(1, problem.labels[rows, None], -torch.inf)
        rivals = nearness.topk(min(_RIVALS, clean.shape[-1] - 1)).indices
        first = clean.gather(2, rivals.expand(len(clean), -1, -1)).flatten(1).T
        rows = rows.repeat_interleave(rivals.shape[1])
        played = torch.zeros_like(rows)
        return Duels(rows, rivals.flatten(), problem.clean[rows], first, first.clone(), played)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: Tensor) -> "Duels":
        return Duels(*(getattr(self, field.name)[kept] for field in fields(self)))

    def __add__(self, other: "Duels") -> "Duels":
        names = [field.name for field in fields(self)]
        return Duels(*(torch.cat([getattr(self, n), getattr(other, n)]) for n in names))

    def gap(self) -> Tensor:
        """Return the way that is left over the way that was made, for the nearest member."""
        gaps = self.now.clamp_min(0) / (self.first - self.now).clamp_min(1e-30)
        return gaps.nan_to_num(torch.inf, torch.inf).amin(1)

    def places(self) -> Tensor:
        """Return each duel's place among its image's, the nearest rival first."""
        order = self.now.amin(1).argsort(stable=True)
        order = order[self.rows[order].argsort(stable=True)]
        rows = self.rows[order]
        places = torch.arange(len(self), device=rows.device) - torch.searchsorted(rows, rows)
        return places[order.argsort()]

    def shortfall(self, problem: Problem, logits: Tensor) -> Tensor:
        """Return [duels, members] from the logits of one point for each duel."""
        every = problem.target.shortfall(logits, problem.labels[self.rows])
        return _of(every, self.rivals).T

    def offer(self, chosen: Tensor, points: Tensor, now: Tensor) -> None:
        """Take a point for each of the chosen duels, where it is better than their best."""
        # A member that has fallen has an infinite shortfall, so more of those is better.
        fallen = now.isinf().sum(1) - self.now[chosen].isinf().sum(1)
        better = (fallen > 0) | ((fallen == 0) & (now.amin(1) < self.now[chosen].amin(1)))
        taken = chosen.nonzero()[better, 0]
        self.points[taken], self.now[taken] = points[better], now[better]

    def fight(
        self, problem: Problem, start: Tensor, sizes: list[float], *, rough: bool, nearest: bool
    ) -> Tensor:
        """Return a point for each duel.

        Of several members, all that are still right are pushed, or with `nearest` above all those
        that are about to fall (Dbouk and Shanbhag, 2022).
        """
        part = problem[self.rows]

        def aim(logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
            labels, rivals = part.labels[rows], self.rivals[rows]
            scaled, fixed = rescaled(logits), logits.detach()
            lead = _of(scaled, rivals) - _of(scaled, labels)
            weights = functional.logsigmoid(-lead.detach())
            if nearest:
                weights = weights + functional.logsigmoid(lead.detach())
            margin = (_of(fixed, rivals) - _of(fixed, labels)).nan_to_num(torch.inf).double()
            wrong = (~part.target.right(fixed, labels)).sum(0)
            return (weights.softmax(0) * lead).sum(0), wrong + margin.mean(0).atan() / math.pi

        return part.climb(aim, start, sizes, rough=rough, owners=self.rows).images


def _of(values: Tensor, classes: Tensor) -> Tensor:
    """Return [members, batch]: one class's value in each row."""
    return values.gather(2, classes.expand(len(values), -1)[..., None])[..., 0]
