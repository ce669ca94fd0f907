"""TRADES: right on the clean image, and the same answer around it (Zhang et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.archs.network import Network
from ompcli.defences.base import Batch
from ompcli.training.adversary import Adversary, evaluating


@dataclass(frozen=True)
class Trades(Adversary):
    beta: float = 6.0

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        with evaluating(net):
            with torch.no_grad():
                clean = batch.logits(net, batch.images).mean(0, keepdim=True)
            start = batch.images + 0.001 * torch.randn_like(batch.images)
            return self.ascend(
                net, batch, lambda near: divergence(clean, near), start, self.eps, self.step_size
            )

    def seen(self, net: Network, batch: Batch) -> list[Tensor]:
        return [batch.images, self(net, batch)]

    def loss(self, net: Network, batch: Batch) -> Tensor:
        clean, near = [batch.logits(net, images) for images in self.seen(net, batch)]
        return batch.cross_entropy(clean) + self.beta * divergence(clean, near).mean()


def divergence(clean: Tensor, near: Tensor) -> Tensor:
    """Return [batch]: KL(softmax(clean) || softmax(near)), as a mean over paths."""
    ours, theirs = torch.broadcast_tensors(clean.log_softmax(-1), near.log_softmax(-1))
    return functional.kl_div(theirs, ours, reduction="none", log_target=True).sum(-1).mean(0)
