"""Copies of a network made for inference: fixed weights, BatchNorm folded away."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from ompcli.archs.layers import BatchNorm, Stochastic, layers_of, replace_layers
from ompcli.archs.network import Network
from ompcli.store.backbone import Backbone

Module = TypeVar("Module", bound=nn.Module)
# Exact types: a subclass may do more than its base, such as apply an activation.
_FUSE: dict[type, Any] = {nn.Conv2d: fuse_conv_bn_eval, nn.Linear: fuse_linear_bn_eval}
_NORMS = (nn.BatchNorm2d, BatchNorm)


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
    """Freeze a module that the caller owns, in place. Only a Sequential says what follows what."""
    # Someone else's code may read a Sequential's layers one by one.
    foreign = {layer for backbone in layers_of(module, Backbone) for layer in backbone.modules()}
    sequences = [
        each for each in module.modules() if type(each) is nn.Sequential and each not in foreign
    ]
    return fold(module.eval(), [pair for layers in sequences for pair in pairwise(layers)])


def fold(module: Module, pairs: Iterable[tuple[nn.Module, nn.Module]]) -> Module:
    """Merge each BatchNorm into the layer whose output it takes, in place."""
    names = {layer: name for name, layer in module.named_modules()}
    for layer, norm in pairs:
        if type(layer) in _FUSE and type(norm) in _NORMS and norm.running_mean is not None:
            module.set_submodule(names[layer], _FUSE[type(layer)](layer, norm))
            module.set_submodule(names[norm], nn.Identity())
    return module.requires_grad_(False)


def observed_pairs(module: nn.Module, images: Tensor) -> list[tuple[nn.Module, nn.Module]]:
    """Run any module, and return each convolution with the BatchNorm that took its output."""
    calls: Counter[nn.Module] = Counter()
    last: list[Any] = [None, None]
    pairs = []

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if type(layer) is nn.Conv2d:
            last[:] = layer, output
        elif inputs[0] is last[1]:
            pairs.append((last[0], layer))

    watched = [layer for layer in module.modules() if type(layer) in (nn.Conv2d, *_NORMS)]
    hooks = [layer.register_forward_hook(watch) for layer in watched]
    with torch.no_grad():
        module(images.clone(memory_format=torch.contiguous_format))
    for hook in hooks:
        hook.remove()
    return [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1]
