"""Adv-BNN: a Gaussian posterior for each weight, trained adversarially (Liu et al., 2019)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ompcli.archs.layers import Layers, NoisyWeights, layers_of, wrap_weights
from ompcli.archs.network import Network
from ompcli.defences.base import Batch, Defence

_FIRST_DEVIATION = 0.01
"""Below the prior's deviation, whose noise would outweigh fresh weights in a short run."""


class Posterior(NoisyWeights):
    def __init__(self, wrapped: nn.Conv2d | nn.Linear) -> None:
        super().__init__(wrapped)
        start = torch.full_like(wrapped.weight, math.log(_FIRST_DEVIATION))
        self.log_deviation = nn.Parameter(start)

    def deviation(self) -> Tensor:
        return self.log_deviation.exp()

    def divergence(self, prior: float) -> Tensor:
        """Return KL(posterior || N(0, prior^2)), summed over the weights."""
        squares = self.deviation().square() + self.wrapped.weight.square()
        return (math.log(prior) - 0.5 - self.log_deviation + squares / (2 * prior**2)).sum()


class AdvBnn(Defence):
    adversary = "pgd"
    replayable = True
    prior: Annotated[float, Field(gt=0)] = 0.1
    alpha: Annotated[float, Field(ge=0)] = 0.02
    """The weight of the KL term. At 1 the loss is the negative evidence lower bound."""

    @property
    def label(self) -> str:
        return "Adv-BNN"

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        return wrap_weights(layers, Posterior)

    def own_parameters(self, net: Network) -> list[nn.Parameter]:
        return [layer.log_deviation for layer in layers_of(net, Posterior)]

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        terms = [layer.divergence(self.prior) for layer in layers_of(net, Posterior)]
        return self.alpha / batch.train_size * torch.stack(terms).sum()

    def measure(self, net: Network) -> dict[str, float]:
        deviations = [layer.deviation().flatten() for layer in layers_of(net, Posterior)]
        return {"mean_deviation": torch.cat(deviations).mean().item()}
