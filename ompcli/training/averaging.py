"""Weight averaging (Izmailov et al., 2018; Gowal et al., 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """An exponential moving average whose span is a share of the steps taken so far.

    The published decays (0.995 to 0.9998) each suit one length of run, and this suits any.
    BatchNorm's statistics are not averaged: the trainer estimates them afresh.
    """

    def __init__(self, net: nn.Module, span: float) -> None:
        self._net, self._span = net, span
        self._current: list[Tensor] = (
            [p for p in net.parameters() if p.requires_grad] if span else []
        )
        self.weights = [weight.detach().clone() for weight in self._current]

    @torch.no_grad()
    def update(self, steps_taken: Tensor) -> None:
        if not self.weights:
            return
        share = 1 / (1 + self._span * (steps_taken - 1))
        changes = torch._foreach_sub(self._current, self.weights)
        torch._foreach_mul_(changes, share)
        torch._foreach_add_(self.weights, changes)

    @torch.no_grad()
    def restore(self, weights: list[Tensor]) -> None:
        for average, saved in zip(self.weights, weights, strict=True):
            average.copy_(saved)

    def restart(self) -> None:
        """Start again from the network's weights."""
        self.restore(self._current)

    @contextmanager
    def in_network(self) -> Iterator[None]:
        """Give the network the averaged weights for a while."""
        if not self.weights:
            yield
            return
        before = {name: value.clone() for name, value in self._net.state_dict().items()}
        with torch.no_grad():
            torch._foreach_copy_(self._current, self.weights)
        try:
            yield
        finally:
            self._net.load_state_dict(before)
