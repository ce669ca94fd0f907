"""Attacks propose, and this scores: every candidate is checked, and run again in float32."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ompcli.attacks.problem import Problem
from ompcli.core.errors import OmpError
from ompcli.models.attacked import AttackedModel

_ROUNDING = 1e-6


class Verifier:
    """The best candidate so far for each image of a problem, and what the attack noticed."""

    def __init__(self, problem: Problem, clean_logits: Tensor) -> None:
        self.problem = problem
        self.clean_logits = clean_logits.to(problem.model.device)
        self.images, self.logits = problem.clean.clone(), self.clean_logits.clone()
        self._exempt = problem.criterion.exempt(problem.model, self.logits, problem.labels)
        self.zero_gradient = torch.zeros_like(self._exempt)
        """True where every run of the attack began at a zero or non-finite gradient."""
        self.masked = torch.zeros_like(self._exempt)
        """True where no gradient that the attack had predicts what the model does."""
        self.within_reach = torch.zeros_like(self._exempt, dtype=torch.float32)
        """The chance that an attack which was cut short would have gone on to break each image."""
        self.signs: list[str] = []
        """The signs of gradient masking."""
        none = torch.zeros_like(self._standing())
        self.broken: dict[str, Tensor] = defaultdict(none.clone)
        """For each stage, [members, images]: what it broke."""
        self.broken_late = none.clone()
        """The same for the audit's last stages together."""

    def open_rows(self, among: Tensor | None = None) -> Tensor:
        """Return the rows, of all or of these, on which an attack has something left to gain."""
        problem = self.problem
        over = problem.criterion.is_met(problem.model, self.logits, problem.labels) | self._exempt
        return (~over).nonzero()[:, 0] if among is None else among[~over[among]]

    def submit(self, stage: str, rows: Tensor, candidates: Tensor, forced: bool = False) -> Tensor:
        """Keep the candidates that beat the best so far, or with `forced` all. Return their logits.

        `rows` gives each candidate's image, and may name one several times.
        """
        problem, model, criterion = self.problem, self.problem.model, self.problem.criterion
        if len(rows) == 0:
            return self.logits[:, rows]
        candidates, labels = problem.as_scored(candidates, rows), problem.labels[rows]
        self._check(candidates, rows)
        logits = model.logits(candidates)
        score = criterion.score(model, logits, labels)
        better = forced | (score >= criterion.score(model, self.logits[:, rows], labels))
        # Of one image's candidates, the last in rising order of score.
        order = score.argsort(stable=True)
        places = torch.arange(len(rows), device=rows.device)
        last = torch.zeros_like(problem.labels).scatter_reduce(0, rows[order], places, "amax")
        taken = order[(last[rows[order]] == places) & better[order]]
        before = self._standing()
        self.images[rows[taken]], self.logits[:, rows[taken]] = candidates[taken], logits[:, taken]
        self.broken[stage] += before - self._standing()
        return logits

    def adopt(self, rows: Tensor | slice, other: "Verifier", theirs: Tensor | slice) -> None:
        """Take over another verifier's results for the same images, in a ball that is no larger."""
        for name in ("images", "zero_gradient", "masked", "within_reach"):
            getattr(self, name)[rows] = getattr(other, name)[theirs]
        for name in ("logits", "broken_late"):
            getattr(self, name)[:, rows] = getattr(other, name)[:, theirs]
        for stage in (*self.broken, *other.broken):
            self.broken[stage][:, rows] = (
                other.broken[stage][:, theirs] if stage in other.broken else 0
            )
        for sign in other.signs:
            self.note(sign)

    @contextmanager
    def through(self, stand_in: AttackedModel, stage: str) -> Iterator["Verifier"]:
        """Yield a verifier of the standing images on a stand-in. What it ends with is submitted."""
        problem, rows = self.problem[self.open_rows()].on(stand_in), self.open_rows()
        logits = stand_in.logits(problem.clean) if len(rows) else self.logits[:, rows]
        yield (inner := Verifier(problem, logits))
        self.submit(stage, rows, inner.images)
        self.zero_gradient[rows] = inner.zero_gradient
        self.within_reach[rows] = inner.within_reach
        self.broken_late[:, rows] += inner.broken_late

    def note(self, sign: str) -> None:
        if sign not in self.signs:
            self.signs.append(sign)

    def margins(self) -> tuple[Tensor, Tensor]:
        """Return each image's margin when clean and at its best candidate: means over members."""
        criterion, labels = self.problem.criterion, self.problem.labels
        clean, now = (criterion.margin(z, labels).mean(0) for z in (self.clean_logits, self.logits))
        return clean, now

    def _standing(self) -> Tensor:
        stands = self.problem.criterion.stands(self.logits, self.problem.labels).float()
        return stands.mean(0, keepdim=True) if self.problem.model.is_random else stands

    def _check(self, candidates: Tensor, rows: Tensor) -> None:
        """Refuse to score anything outside the ball or outside 0 to 1. A NaN is outside both."""
        distance = self.problem.threat.norm(candidates - self.problem.clean[rows])
        inside = (distance <= self.problem.eps[rows] * (1 + 10 * _ROUNDING) + _ROUNDING).flatten()
        inside &= (candidates.flatten(1).amin(1) >= 0) & (candidates.flatten(1).amax(1) <= 1)
        if not inside.all():
            raise OmpError(
                f"the attack left its radius or the range 0 to 1 on {int((~inside).sum())} images, "
                "so no figure is given: please report this fault"
            )
