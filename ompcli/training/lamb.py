"""LAMB (You et al., 2020): Adam's direction, with a step relative to each layer's norm."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

_BETAS = 0.9, 0.999
_TINY = 1e-12
_UNNORMALISED = 0.2
"""The share of the rate for weights that no BatchNorm follows. A ViT collapses at the whole."""


class Lamb(torch.optim.Optimizer):
    """Moves each weight tensor by `lr` times its own norm, so that its scale does not matter.

    There is no weight decay, and Adam's bias correction cancels in the ratio of the norms. A tensor
    of zeros would never move: give it to another optimiser.
    """

    def __init__(
        self, weights: Sequence[nn.Parameter], lr: Tensor, normalised: Container[nn.Parameter]
    ) -> None:
        """`normalised` holds the weights that a BatchNorm follows. Others take a smaller step."""
        super().__init__(weights, {"lr": lr})
        self._shares = [1.0 if weight in normalised else _UNNORMALISED for weight in weights]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight, share in zip(group["params"], self._shares, strict=True):
            state, gradient = self.state[weight], weight.grad
            if not state:
                state["mean"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
            state["mean"].lerp_(gradient, 1 - _BETAS[0])
            state["square"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            update = torch.div(state["mean"], state["square"].sqrt().add_(_TINY), out=gradient)
            trust_ratio = weight.norm() / update.norm().clamp_min(_TINY)
            weight.addcmul_(update, group["lr"] * trust_ratio, value=-share)
