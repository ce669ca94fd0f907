"""Learn2Perturb: learned noise on the features, updated in turn (Jeddi et al., 2020)."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ompcli.archs.layers import Layers, Stochastic, layers_of
from ompcli.archs.network import Network
from ompcli.archs.resnet import Block
from ompcli.core.errors import InputError
from ompcli.defences.base import AttackedLabels, Batch, Defence, Perturb, half_adversarial_loss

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
    """The weight of the term that rewards noise."""
    attacked_labels: AttackedLabels = "predicted"
    noise_optimiser: Literal["adam", "sgd"] = "sgd"
    """Adam would follow that term's tiny gradient at its full rate, and triple the noise."""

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
            raise InputError(
                "--baseline l2p adds its noise after a BatchNorm2d layer, and finds none: "
                "choose an --arch such as resnet20"
            )
        return changed

    def own_parameters(self, net: Network) -> list[nn.Parameter]:
        return [layer.excess for layer in layers_of(net, Injection)]

    @property
    def own_optimiser(self) -> Literal["adam", "sgd"]:
        return self.noise_optimiser

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        """Return -gamma / H(epoch) times the sum of sqrt(deviation), H the harmonic number."""
        epoch = torch.as_tensor(batch.done * batch.epochs).floor() + 1
        harmonic = torch.digamma(epoch + 1) + np.euler_gamma
        roots = [layer.deviation().sqrt().sum() for layer in layers_of(net, Injection)]
        return -self.gamma / harmonic * torch.stack(roots).sum()

    def losses(self, net: Network, batch: Batch, perturb: Perturb) -> Iterator[Tensor]:
        yield self.penalty(net, batch)
        yield half_adversarial_loss(net, batch, perturb, self.attacked_labels)

    def measure(self, net: Network) -> dict[str, float]:
        deviations = [layer.deviation().flatten() for layer in layers_of(net, Injection)]
        return {"mean_deviation": torch.cat(deviations).mean().item()}
