"""The layers that torch does not have."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = TypeVar("Layer", bound=nn.Module)
Layers = dict[str, nn.Module]
"""An architecture: named layers, run in order. The last is always the classifier."""
CLASSIFIER = "linear"
BOTTLENECK = "bottleneck"
"""The first layer of a head that a defence puts before the classifier."""
BACKBONE = "backbone"
"""The layer that holds all of a library's network but its classifier."""


class Normalise(nn.Module):
    """Standardises pixels inside the model, so that radii stay in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class GlobalPool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad:  # Keeps the gradient in channels-last memory, which is faster.
            return features.permute(0, 2, 3, 1).mean((1, 2))
        return functional.adaptive_avg_pool2d(features, 1).flatten(1)


class Classifier(nn.Linear):
    """The last layer. It stays in float32, since bfloat16 would round away a close margin."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_meta or not torch.is_autocast_enabled(features.device.type):
            return super().forward(features)
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())


class Paths(nn.ModuleList):
    """Alternatives for one layer. `Network` runs the layers after it once for each."""


def alternatives(layer: nn.Module) -> list[nn.Module]:
    """Return a layer's paths. An ordinary layer is its own only one."""
    return list(layer) if isinstance(layer, Paths) else [layer]


class Noise(nn.Module):
    """Gaussian noise on the classifier's input, drawn for each image.

    It is added in training only. An evaluation adds the equivalent noise to the logits instead, so
    that many draws share one forward pass.
    """

    def factor(self) -> Tensor:
        """Return F [features, features], such that the covariance is F F^T."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        return features + torch.randn_like(features, dtype=torch.float32) @ self.factor().T


class Stochastic(nn.Module):
    """A layer that draws anew at every pass, in evaluation too. Its network is a random model."""

    def noise_free(self) -> nn.Module:
        """Return the deterministic layer that replaces this one in an export."""
        return nn.Identity()


class NoisyWeights(Stochastic):
    """A convolution or a linear layer, with Gaussian noise on its weights: one draw a batch."""

    def __init__(self, wrapped: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.wrapped = wrapped

    def deviation(self) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        mean = self.wrapped.weight
        drawn = {"weight": mean + self.deviation() * torch.randn_like(mean)}
        return torch.func.functional_call(self.wrapped, drawn, features)

    def noise_free(self) -> nn.Module:
        return self.wrapped


class BatchNorm(nn.BatchNorm2d):
    """BatchNorm that takes feature maps [N, C, H, W] or vectors [N, C]."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class PathBatchNorm(BatchNorm):
    """BatchNorm with one scale and shift, and a row of running statistics for each path."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, channels: int, paths: int, eps: float) -> None:
        super().__init__(channels, eps)
        self.running_mean = torch.zeros(paths, channels)
        self.running_var = torch.ones(paths, channels)
        self.path = 0

    def forward(self, features: Tensor) -> Tensor:
        mean, var = self.running_mean[self.path], self.running_var[self.path]
        return functional.batch_norm(
            features, mean, var, self.weight, self.bias, self.training, self.momentum, self.eps
        )

    def of_path(self, path: int) -> BatchNorm:
        """Return an ordinary BatchNorm with this path's statistics."""
        norm = BatchNorm(self.num_features, self.eps, device=self.weight.device)
        rows = {"running_mean": self.running_mean[path], "running_var": self.running_var[path]}
        norm.load_state_dict(self.state_dict() | rows)
        return norm


def initialise(module: nn.Module) -> None:
    """Draw fresh weights: He's for convolutions, torch's default for linear layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        elif isinstance(layer, nn.Linear):
            layer.reset_parameters()


def initialised(layers: Layers) -> Layers:
    """Return the layers after `initialise`."""
    initialise(nn.ModuleDict(layers))
    return layers


def replace_layers(root: nn.Module, kind: type[Layer], make: Callable[[Layer], nn.Module]) -> None:
    """Replace, in place, every layer of this kind below `root`."""
    for name, layer in list(root.named_modules()):
        if isinstance(layer, kind):
            root.set_submodule(name, make(layer))


def wrap_weights(layers: Layers, kind: type[NoisyWeights]) -> Layers:
    """Return the layers with noise on every convolution and on the classifier."""
    whole = nn.ModuleDict(layers)
    replace_layers(whole, nn.Conv2d, kind)
    replace_layers(whole, Classifier, kind)
    return dict(whole.items())


def layers_of(root: nn.Module, kind: type[Layer]) -> list[Layer]:
    return [layer for layer in root.modules() if isinstance(layer, kind)]
