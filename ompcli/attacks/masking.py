"""Signs that a model hides its gradients (Athalye, Carlini and Wagner, 2018), and a way round."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ompcli.attacks.ascent import Reading, ascend
from ompcli.attacks.losses import soft_margin
from ompcli.attacks.pgd import untargeted
from ompcli.attacks.problem import Problem, falling
from ompcli.attacks.square import square
from ompcli.models.attacked import AttackedModel, margin

PROBABILITIES = "the outputs are probabilities"
BLIND = "gradients are zero or not finite"
_PROBED = 8
_STEPS, _QUERIES = 8, 30
_HUGE = 0.5
"""The change per pixel at which any image can be made grey."""


def signs(problem: Problem) -> list[str]:
    """Race attacks on a few images. Margins tell more than so few verdicts would."""
    target = problem.target
    right = target.right(target.logits(problem.clean), problem.labels).float().mean(0) > 0.5
    problem = problem[right.nonzero()[:_PROBED, 0]]
    if len(problem) == 0:
        return []
    threat, clean, labels = problem.threat, problem.clean, problem.labels

    def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
        return Reading(soft_margin(target.search(points, False), labels[rows]))

    def lead(points: Tensor) -> Tensor:
        return margin(target.logits(points), labels).mean(0)

    def gain(points: Tensor) -> Tensor:
        return lead(points) - before

    before, size = lead(clean), target.batch_for(clean)
    fgsm, pgd = (
        gain(ascend(objective, clean, clean, threat, sizes, batch_size=size).images)
        for sizes in ([threat.eps], falling(threat.eps, _STEPS))
    )
    searched = gain(square(problem, _QUERIES, drop=False))
    # The second term is a random model's own scatter.
    beaten = pgd + 0.05 * pgd.abs() + 3 * gain(clean).abs().max() + 1e-4 * before.abs()
    found = ["FGSM beats PGD"] * bool((fgsm > beaten).float().mean() > 0.5)
    found += ["Square beats PGD"] * bool((searched > beaten).float().mean() >= 0.25)
    wide = replace(threat, eps=threat.eps * _HUGE / threat.per_pixel(clean))
    attacked = untargeted(replace(problem, threat=wide), clean, falling(wide.eps, 30, 0.5)).images
    if (lead(attacked) < 0).float().mean() >= 0.25:
        found.append("images stand at a radius that can erase them")
    return found


class _Bypass(nn.Module):
    """Takes whatever a module does to an image before its first weights as having slope 1."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.took = module, False

    def forward(self, images: Tensor) -> Tensor:
        def reconnect(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
            for hook in hooks:
                hook.remove()
            self.took = len(inputs) == 1 and inputs[0].numel() == images.numel()
            if not self.took:
                return None
            return inputs[0].detach() + (images - images.detach()).reshape(inputs[0].shape)

        layers = [m for m in self.module.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        hooks = [layer.register_forward_pre_hook(reconnect) for layer in layers]
        try:
            return self.module(images)
        finally:
            for hook in hooks:
                hook.remove()


def bypass(target: AttackedModel, image: Tensor) -> AttackedModel | None:
    """Return the target with gradients that skip its input's transforms, if it has such a place."""
    module = _Bypass(target.module)
    with torch.no_grad():
        module(image)
    return replace(target, module=module) if module.took else None
