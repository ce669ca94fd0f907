"""FGSM and PGD on a target."""

from torch import Tensor

from ompcli.attacks.ascent import Ascent, Reading, ascend
from ompcli.attacks.losses import LOSSES, soft_margin
from ompcli.devices import exact_float32, has_bfloat16
from ompcli.draws import Draws
from ompcli.specs import AttackSpec
from ompcli.targets.target import Target
from ompcli.threat import threat_model

_SHARPNESS = 10.0
_BFLOAT16_FROM = 4 / 255
"""bfloat16 rounds a bright pixel by up to half a level, which would blur a smaller radius."""


def pgd(
    target: Target, clean: Tensor, labels: Tensor, spec: AttackSpec, draws: Draws, restart: int = 0
) -> Ascent:
    """Propose one candidate per image. FGSM is one step of the whole radius."""
    threat = threat_model(spec.norm, spec.eps)
    loss = LOSSES[spec.loss]
    # One step has no iterates to choose from: the judge weighs it against the clean image.
    keep_worst = spec.keep == "worst" and spec.steps > 1
    bfloat16 = (
        spec.steps > 1
        and spec.protocol == "default"
        and threat.per_pixel(clean) >= _BFLOAT16_FROM
        and has_bfloat16(target.device)
    )

    def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
        logits, wanted = target.search(points, bfloat16), labels[rows]
        if not keep_worst:
            if spec.gradient_draws:
                stage = f"gradient {restart} {step}"
                drawn = target.sample(logits, draws[rows], stage, spec.gradient_draws)
                logits = drawn.flatten(0, 1)
            return Reading(loss(logits, wanted))
        settled = target.settled(logits.detach(), wanted)
        if bfloat16 and settled.any():
            exact = target.logits(points.detach()[settled])
            settled = settled.masked_scatter(settled, target.settled(exact, wanted[settled]))
        # Early steps push towards all near rivals at once, late ones towards the nearest.
        late = spec.loss == "margin" and 2 * step >= spec.steps
        climbed = soft_margin(logits, wanted, _SHARPNESS) if late else loss(logits, wanted)
        return Reading(climbed, target.harm(logits.detach(), wanted), settled)

    random = spec.random_start or restart > 0
    start = threat.random_point(clean, draws, f"start {restart}") if random else clean
    with exact_float32():
        return ascend(
            objective,
            clean,
            start,
            threat,
            step_sizes(spec),
            keep_worst=keep_worst,
            batch_size=target.batch_for(clean),
        )


def step_sizes(spec: AttackSpec) -> list[float]:
    """Long steps first, which break most images at once; then short ones, which refine."""
    if spec.step_size is not None:
        return [spec.step_size] * spec.steps
    return [2 * spec.eps * (1 - step / spec.steps) ** 2 for step in range(spec.steps)]
