"""What every attack is given, and the gradient ascent that most of them share."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ompcli.attacks.criteria import Criterion, criterion_for
from ompcli.attacks.engine import Ascent, Pace, best_iterate, last_iterate
from ompcli.attacks.rules import Rule
from ompcli.attacks.step import Evaluation, Runs, evaluate
from ompcli.core.devices import exact_float32, has_bfloat16
from ompcli.core.draws import Draws
from ompcli.core.rows import Rows
from ompcli.core.specs import AttackSpec, Loss
from ompcli.models.attacked import AttackedModel
from ompcli.threats import find_threat
from ompcli.threats.base import Threat

BFLOAT16_FROM = 4 / 255 - 1e-6
"""bfloat16 rounds a bright pixel by up to half a level, which would blur a smaller radius."""

CustomLoss = Callable[[Tensor, Runs, bool], tuple[Tensor, Tensor, Tensor | None]]
"""Runs the model on some runs' points, in bfloat16 or not. Gives the logits, the loss to ascend,
and the score that ranks iterates if that is not the criterion's."""


@dataclass(frozen=True)
class Problem(Rows):
    """Images to attack, each with its own radius. Indexing it takes some of them."""

    model: AttackedModel
    clean: Tensor
    """[N, C, H, W] in 0 to 1."""
    labels: Tensor
    index: Tensor
    """Each image's place in its split."""
    eps: Tensor
    """[N, 1, 1, 1]."""
    threat: Threat
    seed: int = 0
    criterion: Criterion = field(default_factory=Criterion)
    eight_bit: bool = False
    """Whether candidates are rounded to 8 bits before they are scored."""
    clean_gradient: Tensor | None = None
    """The loss's gradient at the clean images, if their forward pass has already given it."""
    report: Callable[[float], None] = lambda share: None
    """Takes the share of the attack that is done, as far as the attack knows it."""

    @property
    def draws(self) -> Draws:
        return Draws(self.seed, self.index)

    def on(self, model: AttackedModel) -> "Problem":
        """Return the same images, to be attacked on another model."""
        return replace(self, model=model, clean_gradient=None)

    def project(self, points: Tensor) -> Tensor:
        return self.threat.project(points, self.clean, self.eps)

    def random_start(self, key: str) -> Tensor:
        """Return a random allowed point for each image. The same key gives the same points."""
        return self.threat.random_point(self.clean, self.eps, self.draws, key)

    def as_scored(self, points: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the points as the verifier will take them. Gradients pass any rounding."""
        if not self.eight_bit:
            return points
        fixed = points.detach()
        return self.threat.to_8_bits(fixed, self.clean[rows], self.eps[rows]) + (points - fixed)

    def gradient(
        self, points: Tensor, loss: Loss | CustomLoss = "margin", *, exact: bool = True
    ) -> Tensor:
        """Return the loss's gradient at the points. Unless it is `exact`, bfloat16 may do."""
        batches = Runs.starting(self.clean, self.eps, points).split(self.model.batch_for(points))
        objective = _Objective(self, loss, not exact and bool(self.allows_bfloat16().all()))
        with exact_float32() if exact else nullcontext():
            found = Runs.joined([evaluate(batch, objective) for batch in batches]).gradient
        assert found is not None
        return found

    def ascend(
        self,
        start: Tensor,
        rule: Rule,
        loss: Loss | CustomLoss = "margin",
        *,
        exact: bool = False,
        keep_last: bool = False,
        images: Tensor | None = None,
        gradient: Tensor | None = None,
        draws: int = 0,
    ) -> Ascent:
        """Return each row's best iterate, and drop the rows that have nothing left to gain.

        Args:
            exact: Never search in bfloat16 or TF32.
            keep_last: Take every step on every row, and return the last iterate.
            images: The number of each row's image. The rows of one image are dropped together.
            gradient: The gradient at `start`, if it is known.
            draws: The passes that the loss makes of a random model, if not the usual number.
        """
        model = self.model
        bfloat16 = not exact and bool(self.allows_bfloat16().all())
        # A GPU convolves in TF32 unless it is told not to.
        low_precision = bfloat16 or (not exact and model.device.type == "cuda")
        runs = replace(Runs.starting(self.clean, self.eps, start), gradient=gradient)
        arguments = (runs, _Objective(self, loss, bfloat16, rule.by_loss), self.threat, rule)
        size, inexact = model.batch_for(start, draws), low_precision or model.batch_dependent
        with nullcontext() if low_precision else exact_float32():
            if keep_last:
                return last_iterate(*arguments, size)
            confirm = self._confirm if inexact and not model.is_random else None
            pace = Pace.of(model.device)
            return best_iterate(*arguments, size, pace, confirm=confirm, images=images)

    def allows_bfloat16(self) -> Tensor:
        """Return where bfloat16 is faster, and fine enough for the radius and the module."""
        fine = self.threat.per_pixel(self.clean, self.eps).flatten() >= BFLOAT16_FROM
        return fine & (self.model.autocast and has_bfloat16(self.model.device))

    def _confirm(self, runs: Runs) -> Tensor:
        assert runs.best is not None
        logits = self.model.logits(self.as_scored(runs.best, runs.row))
        return self.criterion.is_met(self.model, logits, self.labels[runs.row])


@dataclass(frozen=True)
class _Objective:
    problem: Problem
    loss: Loss | CustomLoss
    bfloat16: bool
    by_loss: bool = False

    def __call__(self, points: Tensor, runs: Runs) -> Evaluation:
        model, criterion = self.problem.model, self.problem.criterion
        labels = self.problem.labels[runs.row]
        points, score = self.problem.as_scored(points, runs.row), None
        if isinstance(self.loss, str):
            logits = model.forward(points, self.bfloat16)
            loss = criterion.loss(self.loss, logits, labels, runs.sharpness)
        else:
            logits, loss, score = self.loss(points, runs, self.bfloat16)
        if runs.best_score is None:
            return Evaluation(loss)
        if self.by_loss:
            score = loss.detach()
        elif model.is_random:  # A few draws would rank the iterates by luck, so the latest wins.
            score = runs.best_score.clamp_min(0) + 1
        elif score is None:
            score = criterion.score(model, logits.detach(), labels)
        return Evaluation(loss, score, criterion.is_met(model, logits.detach(), labels))


def drawn_loss(problem: Problem, spec: AttackSpec, key: str) -> Loss | CustomLoss:
    """Return the spec's loss. A paper's protocol takes it on its own number of draws (EOT)."""
    if not (spec.gradient_draws and problem.model.is_noisy):
        return spec.loss
    steps: Counter[int] = Counter()

    def loss(images: Tensor, runs: Runs, bfloat16: bool) -> tuple[Tensor, Tensor, None]:
        steps[batch := int(runs.row[0])] += 1
        draws, name = problem.draws[runs.row], f"{key} {steps[batch] - 1}"
        logits = problem.model.eot_logits(images, draws, name, spec.gradient_draws)
        labels = problem.labels[runs.row]
        return logits, problem.criterion.loss(spec.loss, logits, labels, runs.sharpness), None

    return loss


def problem_for(
    spec: AttackSpec, model: AttackedModel, clean: Tensor, labels: Tensor, index: Tensor, seed: int
) -> Problem:
    eps, threat, criterion = (
        radii(spec.eps, clean),
        find_threat(spec.norm),
        criterion_for(spec.target),
    )
    return Problem(model, clean, labels, index, eps, threat, seed, criterion, spec.eight_bit)


def radii(eps: float, images: Tensor) -> Tensor:
    """Return one radius for each image."""
    return torch.full((len(images), 1, 1, 1), eps, device=images.device)
