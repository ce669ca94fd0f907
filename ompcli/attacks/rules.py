"""Step-size rules: what tells one step of a run from the next."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ompcli.attacks.step import Runs

SHARP = 10.0


@dataclass(frozen=True)
class Rule:
    steps: int
    by_loss: ClassVar[bool] = False
    """Whether the best iterate is the one with the highest loss, and not the largest margin."""

    def begin(self, runs: Runs) -> Runs:
        """Return the runs with any state that the rule keeps."""
        return runs

    def prepare(self, runs: Runs, number: int) -> Runs:
        """Return the runs set up for the step of this number, from 0."""
        return runs


@dataclass(frozen=True)
class Fixed(Rule):
    size: Tensor | float = 0.0
    """In units of the norm. A tensor has a row for each run."""

    def begin(self, runs: Runs) -> Runs:
        return replace(runs, step_size=torch.zeros_like(runs.eps) + self.size)


@dataclass(frozen=True)
class Falling(Rule):
    """Step k of n is first x eps x (1 - k / n)^2, and the loss turns sharp halfway.

    Long steps break most images at once, and short ones then refine towards the nearest class.
    """

    first: float = 2.0

    def prepare(self, runs: Runs, number: int) -> Runs:
        size = self.first * (1 - number / self.steps) ** 2 * runs.eps
        if 2 * (number + 1) < self.steps:
            return replace(runs, step_size=size)
        return replace(runs, step_size=size, sharpness=torch.full_like(runs.sharpness, SHARP))
