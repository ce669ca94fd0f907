"""AutoAttack (Croce and Hein, 2020), from its reference code, on one of our targets."""

import logging

import torch
from torch import Tensor, nn

from ompcli.attacks.problem import Problem
from ompcli.core.devices import exact_float32
from ompcli.core.errors import needing
from ompcli.core.specs import Norm
from ompcli.models.attacked import AttackedModel


class _Queried(nn.Module):
    """The target as its users meet it: one answer a query, from a random member and draw."""

    def __init__(self, target: AttackedModel) -> None:
        super().__init__()
        self.target = target

    def forward(self, images: Tensor) -> Tensor:
        # The reference code takes views of gradients, which channels-last ones have none of.
        if images.requires_grad:
            images = images.view_as(images)
            images.register_hook(torch.Tensor.contiguous)
        logits = self.target.query(images)
        members = torch.randint(len(logits), (len(images),), device=images.device)
        return logits[members, torch.arange(len(images), device=images.device)]


def autoattack(problem: Problem, norm: Norm, variant: str, classes: int, seed: int) -> Tensor:
    """Propose one candidate per image. `variant` is "standard", or "rand" for a random model."""
    target, clean = problem.target, problem.clean.contiguous()
    attack = needing("pyautoattack", "autoattack").AutoAttack(
        _Queried(target),
        norm=norm.capitalize(),
        eps=problem.threat.eps,
        version=variant,
        device=target.device,
        seed=seed % 2**32,
    )
    for part in (attack, attack.apgd, attack.apgd_targeted):
        part.logger = logging.Logger("autoattack", logging.CRITICAL)
    # Its DLR loss needs 3 classes, and the targeted one 4.
    needs = {"apgd-dlr": 3, "apgd-t": 4}
    attack.attacks_to_run = [a for a in attack.attacks_to_run if classes >= needs.get(a, 2)]
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, classes - 1)
    with exact_float32():
        size = target.batch_for(clean, 1)
        found, _ = attack.run_standard_evaluation(clean, problem.labels, batch_size=size)
    return problem.threat.project(found.detach().nan_to_num(), clean)
