"""The Minimum-Margin attack (Gao et al., 2022), as MM3: three target classes, 20 steps each.

It is targeted APGD on the margin z_target - z_true, so pyautoattack's APGD takes its steps.
"""

import torch
from networks import Case
from pyautoattack.autopgd_base import APGDAttack_targeted
from torch import Tensor, nn


class _MarginApgd(APGDAttack_targeted):
    def dlr_loss_targeted(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.gather(1, self.y_target[:, None]) - logits.gather(1, labels[:, None]))[:, 0]


@torch.no_grad()
def minimum_margin(module: nn.Module, images: Tensor, labels: Tensor, case: Case) -> Tensor:
    """Return the images that it leaves standing."""
    attack = _MarginApgd(
        module, 20, case.norm.capitalize(), eps=case.eps, n_target_classes=3, device=images.device
    )
    size = case.peers_batch_size(images)
    pairs = zip(images.split(size), labels.split(size), strict=True)
    return torch.cat([module(attack.perturb(x, y)).argmax(1) == y for x, y in pairs])
