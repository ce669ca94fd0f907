"""Parametric Noise Injection, layer-wise on the weights (He, Rakin and Fan, 2019)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ompcli.archs.layers import Layers, NoisyWeights, layers_of, wrap_weights
from ompcli.archs.network import Network
from ompcli.defences.base import AttackedLabels, Batch, Defence, Perturb, half_adversarial_loss


class Injected(NoisyWeights):
    """The noise is a learned multiple of the weights' own deviation."""

    def __init__(self, wrapped: nn.Conv2d | nn.Linear) -> None:
        super().__init__(wrapped)
        self.alpha = nn.Parameter(torch.tensor(0.25))

    def deviation(self) -> Tensor:
        return self.alpha * self.wrapped.weight.detach().std()


class Pni(Defence):
    adversary = "pgd"
    replayable = True
    attacked_labels: AttackedLabels = "predicted"

    @property
    def label(self) -> str:
        return "PNI"

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        return wrap_weights(layers, Injected)

    def own_parameters(self, net: Network) -> list[nn.Parameter]:
        return [layer.alpha for layer in layers_of(net, Injected)]

    def losses(self, net: Network, batch: Batch, perturb: Perturb) -> Iterator[Tensor]:
        yield half_adversarial_loss(net, batch, perturb, self.attacked_labels)

    def measure(self, net: Network) -> dict[str, float]:
        return {"mean_alpha": torch.stack([*self.own_parameters(net)]).abs().mean().item()}
