"""SE-SNN: features drawn from a predicted Gaussian of high entropy (Yu et al., 2021)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ompcli.archs.layers import CLASSIFIER, Classifier, Layers, Stochastic, layers_of
from ompcli.archs.network import Network
from ompcli.defences.base import Batch, Defence


class Gaussian(Stochastic):
    """Predicts a mean and a deviation for each image and feature, and draws from them."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mean, self.spread = Classifier(features, features), Classifier(features, features)
        self.predicted: Tensor | None = None
        """The deviations of the last pass in training."""

    def forward(self, features: Tensor) -> Tensor:
        deviation = functional.softplus(self.spread(features)) + 1e-6
        self.predicted = deviation if self.training else None
        return self.mean(features) + deviation * torch.randn_like(deviation)

    def noise_free(self) -> nn.Module:
        return self.mean


class SeSnn(Defence):
    replayable = True
    weight: Annotated[float, Field(ge=0)] = 0.1
    ceiling: Annotated[float, Field(gt=0)] = 4.0
    """The deviation beyond which entropy earns nothing more."""

    @property
    def label(self) -> str:
        return "SE-SNN"

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        *body, (_, last) = layers.items()
        assert isinstance(last, nn.Linear)
        return dict(body) | {"gaussian": Gaussian(last.in_features), CLASSIFIER: last}

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        """Return the entropy that the features lack. A Gaussian's is ln(deviation) + a constant."""
        (layer,) = layers_of(net, Gaussian)
        deviation, layer.predicted = layer.predicted, None
        assert deviation is not None
        return self.weight * (math.log(self.ceiling) - deviation.log()).relu().mean()
