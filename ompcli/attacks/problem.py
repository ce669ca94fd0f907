"""What every attack is given, and the climb that the gradient attacks share."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ompcli.attacks.ascent import Ascent, Reading, ascend
from ompcli.core.devices import exact_float32, has_bfloat16
from ompcli.core.draws import Draws
from ompcli.models.attacked import AttackedModel
from ompcli.threat import Threat

_BFLOAT16_FROM = 4 / 255
"""bfloat16 rounds a bright pixel by up to half a level, which would blur a smaller radius."""

Aim = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Takes logits, their rows and the step. Gives the loss to climb, and the harm to rank by."""


@dataclass(frozen=True)
class Problem:
    target: AttackedModel
    clean: Tensor
    labels: Tensor
    draws: Draws
    threat: Threat
    eight_bit: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        return replace(
            self, clean=self.clean[rows], labels=self.labels[rows], draws=self.draws[rows]
        )

    def random_start(self, stage: str) -> Tensor:
        return self.threat.random_point(self.clean, self.draws, stage)

    def as_scored(self, points: Tensor, rows: Tensor) -> Tensor:
        """Return the points as the judge will take them. Gradients pass any rounding."""
        if not self.eight_bit:
            return points
        fixed = points.detach()
        return self.threat.to_8_bits(fixed, self.clean[rows]) + (points - fixed)

    def climb(
        self,
        aim: Aim,
        start: Tensor,
        step_sizes: Sequence[float],
        *,
        rough: bool,
        owners: Tensor | None = None,
        slope: Tensor | None = None,
    ) -> Ascent:
        """Return each row's most harmful iterate, dropping the rows that have nothing left to gain.

        With `rough` it may search in bfloat16 or TF32. Rows with one owner are dropped together.
        """
        target, device = self.target, self.clean.device
        bfloat16 = rough and self.may_round
        inexact = bfloat16 or (rough and device.type == "cuda")  # A GPU convolves in TF32.
        owner = torch.arange(len(self), device=device) if owners is None else owners
        fallen = torch.zeros(int(owner.max()) + 1, device=device)

        def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
            points, labels = self.as_scored(points, rows), self.labels[rows]
            logits = target.search(points, bfloat16)
            settled = target.settled(logits.detach(), labels)
            if inexact and not target.is_random and settled.any():
                exact = target.logits(points.detach()[settled])
                settled = settled.masked_scatter(settled, target.settled(exact, labels[settled]))
            fallen.index_add_(0, owner[rows], settled.float())
            loss, harm = aim(logits, rows, step)
            # A few draws would rank a random model's iterates by luck, so the latest wins.
            return Reading(loss, torch.full_like(harm, step) if target.is_random else harm, settled)

        with nullcontext() if inexact else exact_float32():
            return ascend(
                objective,
                self.clean,
                start,
                self.threat,
                step_sizes,
                keep_worst=True,
                batch_size=target.batch_for(self.clean),
                in_play=lambda rows: fallen[owner[rows]] == 0,
                slope=slope,
            )

    @property
    def may_round(self) -> bool:
        """Whether bfloat16 is faster here, and fine enough for the radius and the module."""
        fine = self.threat.per_pixel(self.clean) >= _BFLOAT16_FROM
        return fine and self.target.autocast and has_bfloat16(self.target.device)


class Referee(Protocol):
    """The judge, as an attack of several stages sees it."""

    images: Tensor
    """Each image's worst candidate so far."""
    logits: Tensor
    clean_logits: Tensor

    def open_rows(self) -> Tensor:
        """Return the images on which something is left to gain."""

    def submit(self, stage: str, rows: Tensor, candidates: Tensor) -> Tensor:
        """Have candidates judged, and return their logits. A row may come several times."""


def falling(eps: float, steps: int, first: float = 2.0) -> list[float]:
    """Long steps first, which break most images at once; then short ones, which refine."""
    return [first * eps * (1 - step / steps) ** 2 for step in range(steps)]
