"""Learn2Perturb: learned noise on the features, updated in turn (Jeddi et al., 2020)."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ompcli.archs.layers import Layers, Stochastic, layers_of
from ompcli.archs.network import Network
from ompcli.archs.resnet import Block
from ompcli.core.errors import InputError
from ompcli.defences.base import CLEAN, Batch, Defence, Perturb

_FIRST, _LEAST = 0.25, 0.01


class Injection(Stochastic):
    """Gaussian noise with a deviation for each feature."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.excess = nn.Parameter(torch.full((1, *shape), _FIRST - _LEAST))

    def deviation(self) -> Tensor:
        return _LEAST + self.excess.abs()

    def forward(self, features: Tensor) -> Tensor:
        # One draw a batch, as in the authors' code.
        return features + (self.deviation() * torch.randn_like(self.excess)).to(features.dtype)


class Learn2Perturb(Defence):
    adversary = "pgd"
    replayable = True
    gamma: Annotated[float, Field(ge=0)] = 1e-4

    @property
    def label(self) -> str:
        return "Learn2Perturb"

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        """Add noise before the activation that ends each block, or each plain convolution."""
        changed, features = {}, torch.zeros(1, *shape)
        for name, layer in layers.items():
            with torch.no_grad():
                features = layer.eval()(features)
            changed[name] = layer
            if isinstance(layer, Block):
                layer.body.append(Injection(features.shape[1:]))
            elif isinstance(layer, nn.BatchNorm2d):
                changed[f"{name}_noise"] = Injection(features.shape[1:])
        if len(changed) == len(layers):
            raise InputError("--baseline l2p needs one of ompcli's own architectures")
        return changed

    def own_parameters(self, net: Network) -> list[nn.Parameter]:
        return [layer.excess for layer in layers_of(net, Injection)]

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        """Reward noise, less as the harmonic series of the epochs grows."""
        epoch = torch.as_tensor(batch.done * batch.epochs).floor() + 1
        harmonic = torch.digamma(epoch + 1) + np.euler_gamma
        roots = [layer.deviation().sqrt().sum() for layer in layers_of(net, Injection)]
        return -self.gamma / harmonic * torch.stack(roots).sum()

    def losses(self, net: Network, batch: Batch, perturb: Perturb) -> Iterator[Tensor]:
        yield self.penalty(net, batch)
        yield (perturb.loss(net, batch) + CLEAN.loss(net, batch)) / 2

    def measure(self, net: Network) -> dict[str, float]:
        deviations = [layer.deviation().flatten() for layer in layers_of(net, Injection)]
        return {"mean_deviation": torch.cat(deviations).mean().item()}
