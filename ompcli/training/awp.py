"""Adversarial weight perturbation (AWP; Wu, Xia and Wang, 2020)."""

import torch
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.defences.base import Batch, Perturb
from ompcli.training.adversary import Adversary

_TINY = 1e-20


class Awp(Perturb):
    """The adversary's loss, taken at w + gamma |w| g / |g| for each matrix and kernel w.

    g is that loss's gradient at w. Call `restore` after the backward pass, before the optimiser.
    """

    def __init__(self, adversary: Adversary, gamma: float) -> None:
        self._adversary, self._gamma = adversary, gamma
        self._originals: dict[Tensor, Tensor] = {}

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        return self._adversary(net, batch)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        seen = self._adversary.prepared(net, batch)
        weights = [p for p in net.parameters() if p.requires_grad and p.ndim > 1]
        loss = self._adversary.loss_on(net, batch, seen)
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                self._originals[weight] = weight.clone()
                weight.add_(gradient * (self._gamma * weight.norm() / (gradient.norm() + _TINY)))
        return self._adversary.loss_on(net, batch, seen)

    @torch.no_grad()
    def restore(self) -> None:
        while self._originals:
            weight, original = self._originals.popitem()
            weight.copy_(original)
