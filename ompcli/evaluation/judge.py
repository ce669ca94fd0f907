"""Attacks propose, and this judges: every candidate is checked and scored again in float32."""

from collections import defaultdict

import torch
from torch import Tensor

from ompcli.attacks.problem import Problem
from ompcli.core.errors import OmpError
from ompcli.threat import Threat

_ROUNDING = 1e-6


class Verdict:
    """The worst candidate so far for each image of a problem."""

    def __init__(self, problem: Problem, clean_logits: Tensor) -> None:
        self._problem = problem
        self.clean_logits = clean_logits.to(problem.target.device)
        self.images, self.logits = problem.clean.clone(), self.clean_logits.clone()
        self.blind = torch.zeros_like(problem.labels, dtype=torch.bool)
        """True where every run of the attack began at a zero or non-finite gradient."""
        self.signs: list[str] = []
        self.broken: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(clean_logits)))
        """For each stage, the right answers that it took from each member."""

    def open_rows(self) -> Tensor:
        return (~self._problem.target.settled(self.logits, self._problem.labels)).nonzero()[:, 0]

    def submit(self, stage: str, rows: Tensor, candidates: Tensor, forced: bool = False) -> Tensor:
        """Keep the candidates that do more harm, or with `forced` all. Return their logits."""
        problem, target = self._problem, self._problem.target
        candidates, labels = problem.as_scored(candidates, rows), problem.labels[rows]
        check_candidates(candidates, problem.clean[rows], problem.threat)
        scored = target.logits(candidates)
        harm = target.harm(scored, labels)
        worse = forced | (harm >= target.harm(self.logits[:, rows], labels))
        # Of one image's candidates, the most harmful.
        order = harm.argsort(stable=True)
        places = torch.arange(len(rows), device=rows.device)
        last = torch.zeros_like(problem.labels).scatter_reduce(0, rows[order], places, "amax")
        taken = order[(last[rows[order]] == places) & worse[order]]
        before = self._right_answers()
        self.images[rows[taken]], self.logits[:, rows[taken]] = candidates[taken], scored[:, taken]
        self.broken[stage] += before - self._right_answers()
        return scored

    def _right_answers(self) -> Tensor:
        return self._problem.target.right(self.logits, self._problem.labels).sum(1).cpu()


def check_candidates(candidates: Tensor, clean: Tensor, threat: Threat) -> None:
    """Refuse to score anything outside the ball or outside 0 to 1. A NaN is outside both."""
    inside = threat.distance(candidates, clean) <= threat.eps * (1 + 10 * _ROUNDING) + _ROUNDING
    inside &= (candidates.flatten(1).amin(1) >= 0) & (candidates.flatten(1).amax(1) <= 1)
    if not inside.all():
        raise OmpError(
            f"the attack left its radius or the range 0 to 1 on {int((~inside).sum())} images, "
            "so no figure is given: please report this fault"
        )
