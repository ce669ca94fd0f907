"""TRADES's adversary, which moves the answer away from the clean one (Zhang et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.defences.base import Batch
from ompcli.training.adversary import Adversary, divergence, evaluating


@dataclass(frozen=True)
class Trades(Adversary):
    beta: float | None = 6.0

    def attack(
        self, net: Network, batch: Batch, eps: Tensor | float, step_size: Tensor | float
    ) -> Tensor:
        with evaluating(net):
            with torch.no_grad():
                clean = batch.logits(net, batch.images).mean(0, keepdim=True)
            start = batch.images + 0.001 * torch.randn_like(batch.images)
            return self.ascend(
                net, batch, lambda near: divergence(clean, near), start, eps, step_size
            )
