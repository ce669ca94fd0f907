"""APGD (Croce and Hein, 2020): PGD with momentum, and a step that halves when it stops paying."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ompcli.attacks.pgd import Pgd
from ompcli.attacks.problem import Problem
from ompcli.attacks.rules import SHARP, Rule
from ompcli.attacks.step import Runs
from ompcli.attacks.verifier import Verifier
from ompcli.core.devices import precise
from ompcli.core.options import AttackOptions

_MOMENTUM = 0.25
_RISING = 0.75
"""The step halves unless the loss rose in more than this share of the latest steps."""


@dataclass(frozen=True, kw_only=True)
class _ApgdRuns(Runs):
    best_gradient: Tensor
    last_score: Tensor
    rises: Tensor
    checked_score: Tensor
    """`best_score` at the last checkpoint, or minus infinity if the step was halved there."""


@dataclass(frozen=True)
class Halving(Rule):
    """At each checkpoint, a run that has stalled halves its step and returns to its best point."""

    by_loss = True

    def checkpoints(self) -> dict[int, int]:
        """Return each checkpoint, with the steps since the last: 22% of all, 19%, ..., 6%, 6%."""
        gap, least, shrink = (max(1, int(share * self.steps)) for share in (0.22, 0.06, 0.03))
        found, at = {}, gap
        while at < self.steps:
            found[at], gap = gap, max(gap - shrink, least)
            at += gap
        return found

    def begin(self, runs: Runs) -> Runs:
        lowest = precise(torch.full_like(runs.sharpness, -torch.inf))
        state = vars(runs) | {
            "step_size": 2 * runs.eps,
            "sharpness": torch.full_like(runs.sharpness, SHARP),
            "previous": runs.points,
        }
        return _ApgdRuns(
            **state,
            best_gradient=runs.points,
            last_score=-lowest,
            rises=torch.zeros_like(lowest),
            checked_score=lowest,
        )

    def prepare(self, runs: Runs, number: int) -> Runs:
        assert isinstance(runs, _ApgdRuns)
        gradient, score, best, best_score = runs.gradient, runs.score, runs.best, runs.best_score
        runs = replace(runs, momentum=torch.full_like(runs.eps, _MOMENTUM if number else 0.0))
        if gradient is None or score is None or best is None or best_score is None:
            return runs
        runs = replace(
            runs,
            best_gradient=torch.where(_wide(score >= best_score), gradient, runs.best_gradient),
            last_score=precise(score),
            rises=runs.rises + (score > runs.last_score),
        )
        if (steps := self.checkpoints().get(number)) is None:
            return runs
        stalled = (runs.rises <= _RISING * steps) | (runs.checked_score >= best_score)
        return replace(
            runs,
            step_size=torch.where(_wide(stalled), runs.step_size / 2, runs.step_size),
            points=torch.where(_wide(stalled), best, runs.points),
            gradient=torch.where(_wide(stalled), runs.best_gradient, gradient),
            rises=torch.zeros_like(runs.rises),
            checked_score=best_score.masked_fill(stalled, -torch.inf),
        )


class Apgd(Pgd):
    options = ("loss", "steps", "restarts", "target")
    descends = False

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        loss, steps = options["loss"] or "ce", options["steps"] or 100
        return {
            "title": f"APGD-CE-{steps}" if loss == "ce" else f"margin APGD-{steps}",
            "loss": loss,
            "steps": steps,
            "restarts": options["restarts"],
            "random_start": True,
        }

    def rule(self) -> Rule:
        return Halving(self.spec.steps)

    def run(self, problem: Problem, verifier: Verifier) -> None:
        """APGD is a reference, so it runs as published, with no check of its gradient."""

    def _steps(self) -> str:
        return "momentum, and steps that halve from twice the radius"


def _wide(rows: Tensor) -> Tensor:
    return rows[:, None, None, None]
