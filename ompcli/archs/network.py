"""A classifier in which one layer may have several paths."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ompcli.archs.layers import (
    BOTTLENECK,
    CLASSIFIER,
    Layers,
    Noise,
    PathBatchNorm,
    Paths,
    alternatives,
    replace_layers,
)


class Network(nn.Module):
    """Maps images in 0 to 1 to logits [paths, batch, classes]. A plain network has one path.

    The branch is the `Paths` layer, or else the classifier. The stem, which is the layers before
    it, runs once for all paths. The tail, which is the layers after it, runs once for each.
    """

    def __init__(self, layers: Layers, width: int | None = None) -> None:
        super().__init__()
        self.width = width
        """The channels of the feature maps at full resolution, if the architecture states them."""
        self.layers = nn.Sequential(OrderedDict(layers))
        branches = [at for at, layer in enumerate(self.layers) if isinstance(layer, Paths)]
        self.has_paths = bool(branches)
        self._cut = branches[0] if branches else len(layers) - 1
        self._frozen = 0
        self._path_norms = [layer for layer in self.modules() if isinstance(layer, PathBatchNorm)]

    @property
    def head_start(self) -> int:
        """The place of the first layer after the pooled features."""
        names = [name for name, _ in self.layers.named_children()]
        return names.index(BOTTLENECK if BOTTLENECK in names else CLASSIFIER)

    def freeze_features(self) -> None:
        """Fix the layers before the head: their weights, and their BatchNorm statistics too."""
        self._frozen = self.head_start
        self.layers[: self._frozen].requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.layers[: self._frozen].eval()
        return self

    @property
    def branch(self) -> list[nn.Module]:
        return alternatives(self.layers[self._cut])

    @property
    def paths(self) -> int:
        return len(self.branch)

    @property
    def has_tail(self) -> bool:
        """Whether layers follow the branch. If none do, all paths cost about as much as one."""
        return self._cut < len(self.layers) - 1

    @property
    def noise(self) -> Noise | None:
        return next((layer for layer in self.layers if isinstance(layer, Noise)), None)

    def logit_noise(self) -> Tensor | None:
        """Return A [paths, classes, features]: the noise adds A z to the logits, z ~ N(0, I)."""
        if self.noise is None:
            return None
        weights = torch.stack(
            [last.get_parameter("weight") for last in alternatives(self.layers[-1])]
        )
        return (weights @ self.noise.factor()).expand(self.paths, -1, -1)

    def forward(self, images: Tensor, paths: Sequence[int] | None = None) -> Tensor:
        features, end = self._stem(images), len(self.layers)
        wanted = range(self.paths) if paths is None else paths
        return torch.stack([self._along(path, features, end) for path in wanted])

    def split_across_paths(self, images: Tensor, paths: Sequence[int]) -> Tensor:
        """For training: send a part of the batch down each path, and run the tail once on all.

        Returns [1, batch, classes]. A BatchNorm that follows the branch directly sees each path's
        images apart; later ones pool them, so their statistics must be estimated afterwards.
        """
        leaves = (each for each in self.layers[self._cut + 1].modules() if not [*each.children()])
        end = self._cut + 1 + isinstance(next(leaves), nn.BatchNorm2d)
        parts = zip(paths, self._stem(images).tensor_split(len(paths)), strict=True)
        return self.layers[end:](torch.cat([self._along(*part, end) for part in parts]))[None]

    def _stem(self, images: Tensor) -> Tensor:
        return self.layers[: self._cut](images.to(memory_format=torch.channels_last))

    def _along(self, path: int, features: Tensor, end: int) -> Tensor:
        """Run one path, and the layers after it up to `end`."""
        for norm in self._path_norms:
            norm.path = path
        return self.layers[self._cut + 1 : end](self.branch[path](features))

    def copy_stem(self) -> nn.Sequential:
        return nn.Sequential(*copy.deepcopy(list(self.layers)[: self._cut]))

    def copy_head(self, path: int) -> nn.Sequential:
        """Return one path and the tail as ordinary layers that hold nothing of the other paths."""
        layers = [self.branch[path], *list(self.layers)[self._cut + 1 :]]
        head = nn.Sequential(*copy.deepcopy(layers))
        replace_layers(head, PathBatchNorm, lambda norm: norm.of_path(path))
        return head
