"""FGSM and PGD on a target."""

import torch
from torch import Tensor

from ompcli.attacks.ascent import Ascent, Reading, ascend, gradient_of
from ompcli.attacks.losses import LOSSES, soft_margin
from ompcli.attacks.problem import Problem, falling
from ompcli.core.devices import exact_float32
from ompcli.core.specs import AttackSpec, Loss
from ompcli.models.attacked import AttackedModel

_SHARPNESS = 10.0


def logits_and_slope(
    target: AttackedModel, images: Tensor, labels: Tensor, loss: Loss
) -> tuple[Tensor, Tensor]:
    """Return a deterministic target's float32 logits, and from that pass the loss's gradient."""
    logits, slopes, size = [], [], target.batch_for(images)
    with torch.enable_grad(), exact_float32():
        for batch, wanted in zip(images.split(size), labels.split(size), strict=True):
            points = batch.detach().requires_grad_()
            found = target.search(points, bfloat16=False)
            slopes.append(gradient_of(LOSSES[loss](found, wanted).sum(), points))
            logits.append(found.detach())
    return torch.cat(logits, 1), torch.cat(slopes)


def pgd(
    problem: Problem, spec: AttackSpec, restart: int = 0, slope: Tensor | None = None
) -> Ascent:
    """Propose one candidate per image. FGSM is one step of the whole radius.

    `slope` is the gradient at the clean images, for a run that starts there.
    """
    random = spec.random_start or restart > 0
    start = problem.random_start(f"start {restart}") if random else problem.clean
    fixed = spec.step_size
    sizes = falling(spec.eps, spec.steps) if fixed is None else [fixed] * spec.steps
    # One step has no iterates to choose from: the judge weighs it against the clean image.
    if spec.keep == "worst" and spec.steps > 1:
        return untargeted(problem, start, sizes, spec.loss, slope)
    target, loss = problem.target, LOSSES[spec.loss]
    bfloat16 = spec.steps > 1 and spec.protocol == "default" and problem.may_round

    def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
        stage, draws = f"gradient {restart} {step}", problem.draws[rows]
        logits = target.drawn(points, bfloat16, draws, stage, spec.gradient_draws)
        return Reading(loss(logits, problem.labels[rows]))

    batch_size = target.batch_for(start, spec.gradient_draws)
    with exact_float32():
        return ascend(
            objective,
            problem.clean,
            start,
            problem.threat,
            sizes,
            batch_size=batch_size,
            slope=slope,
        )


def untargeted(
    problem: Problem,
    start: Tensor,
    sizes: list[float],
    loss: Loss = "margin",
    slope: Tensor | None = None,
) -> Ascent:
    """Climb towards any wrong class, and keep each image's worst iterate."""

    def aim(logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        labels = problem.labels[rows]
        # Early steps push towards all near rivals at once, late ones towards the nearest.
        late = loss == "margin" and 2 * step >= len(sizes)
        climbed = soft_margin(logits, labels, _SHARPNESS) if late else LOSSES[loss](logits, labels)
        return climbed, problem.target.harm(logits.detach(), labels)

    return problem.climb(aim, start, sizes, rough=True, slope=slope)
