"""Copies of a network made for inference: fixed weights, BatchNorm folded away."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from ompcli.archs.layers import BatchNorm, Stochastic, replace_layers
from ompcli.archs.network import Network

Module = TypeVar("Module", bound=nn.Module)


class Branched(nn.Module):
    """One stem and some heads. Gives logits [heads, batch, classes]."""

    def __init__(self, stem: nn.Module, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stem = stem
        self.heads = nn.ModuleList(heads)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return torch.stack([head(features) for head in self.heads])


class MeanOfPaths(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits.mean(0)


def branched(net: Network) -> Branched:
    """Return every path of the network, frozen."""
    return freeze(Branched(net.copy_stem(), [net.copy_head(path) for path in range(net.paths)]))


def classifier(net: Network, path: int | str, *, noise: bool = False) -> nn.Sequential:
    """Return one path, or the "ensemble", as a frozen module that gives [batch, classes].

    With `noise`, its `Stochastic` layers stay as they are.
    """
    if not isinstance(path, int):
        return nn.Sequential(branched(net), MeanOfPaths()).eval()
    module = net.copy_stem() + net.copy_head(path)
    if not noise:
        replace_layers(module, Stochastic, lambda layer: layer.noise_free())
    return freeze(module)


def freeze(module: Module) -> Module:
    """Freeze a module that the caller owns, in place."""
    module.eval()
    # Exact types: a foreign backbone's subclasses may do more than their bases.
    for layers in [m for m in module.modules() if type(m) is nn.Sequential]:
        for at in reversed(range(1, len(layers))):
            layer, norm = layers[at - 1], layers[at]
            if type(layer) in (nn.Conv2d, nn.Linear) and type(norm) in (nn.BatchNorm2d, BatchNorm):
                fuse = fuse_conv_bn_eval if isinstance(layer, nn.Conv2d) else fuse_linear_bn_eval
                layers[at - 1] = fuse(layer, norm)  # type: ignore[type-var, arg-type]
                del layers[at]
    return module.requires_grad_(False)
