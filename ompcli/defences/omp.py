"""Orthogonal Multi-Path: one layer becomes several, whose weights are kept orthogonal."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from ompcli.archs import find_arch
from ompcli.archs.layers import (
    BACKBONE,
    CLASSIFIER,
    Layers,
    PathBatchNorm,
    Paths,
    initialise,
    replace_layers,
)
from ompcli.archs.network import Network
from ompcli.archs.resnet import Block
from ompcli.archs.wide_resnet import PreActivationBlock
from ompcli.core.errors import InputError, unknown
from ompcli.defences.base import Batch, Defence

_PHASE_IN = 0.6
"""The fraction of a run over which the penalty grows, if the paths start parallel."""


def omp_layer(arch: str, position: str) -> str:
    """Return the layer that OMP-a, -b or -c replaces (A.2)."""
    if position == "c":
        return CLASSIFIER
    layer = find_arch(arch).first if position == "a" else find_arch(arch).middle
    if layer is None:
        raise InputError(f"{arch} names no layer for --omp {position}: use --omp c or --omp-at")
    return layer


class Omp(Defence):
    replayable = True
    layer: str
    paths: Annotated[int, Field(ge=1, le=1000)] = 10
    weight: Annotated[float, Field(ge=0)] = 0.1
    """The paper's lambda."""
    shared_statistics: bool = False
    """One set of BatchNorm statistics for all paths, as the authors had. It makes paths uneven."""
    close_start: bool = False
    """The paths start with similar outputs, which speeds up training on split batches.

    A path that is a residual block starts as its shortcut.
    """
    parallel_start: bool = False
    """The first layer's close start: almost equal weights, and a penalty that is phased in."""
    fixed: bool = False
    """The ablation of A.5: the paths keep their random weights."""

    @property
    def label(self) -> str:
        return f"{'fixed ' * self.fixed}OMP at {self.layer}"

    @property
    def in_force_from(self) -> float:
        return _PHASE_IN if self.parallel_start else 0.0

    def with_close_start(self, arch: str, peak_rate: float, steps: int) -> Self:
        """Return the block with a close start, unless the run is too short to end orthogonal."""
        is_first = self.layer != CLASSIFIER and self.layer == find_arch(arch).first
        if is_first and self.weight * peak_rate * steps < 4:
            return self
        return self.model_copy(update={"close_start": True, "parallel_start": is_first})

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        sites = [name for name, layer in layers.items() if _weights(layer) and name != BACKBONE]
        if self.layer not in sites:
            raise unknown("layer", self.layer, sites)
        branch = Paths(self._fresh_path(layers[self.layer]) for _ in range(self.paths))
        for weight in _weights(branch):
            weight.requires_grad_(not self.fixed)
        tail = nn.ModuleDict(dict(list(layers.items())[list(layers).index(self.layer) + 1 :]))
        if not self.shared_statistics:
            replace_layers(
                tail, nn.BatchNorm2d, lambda bn: PathBatchNorm(bn.num_features, self.paths, bn.eps)
            )
        return {**layers, self.layer: branch, **dict(tail.items())}

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        terms = []
        phase = torch.as_tensor(batch.done / _PHASE_IN).clamp_max(1)
        share = phase**4 if self.parallel_start else 1.0
        for gram, across in _inner_products(net):
            # The term curves by 4 * weight * |W|^2, so wide layers would diverge at a high rate.
            # Each pair has its own cap: one long path must not free the others from the penalty.
            own = 4 * gram.detach().abs().sum(1)
            weights = (batch.max_curvature / own.maximum(own[:, None])).clamp_max(self.weight)
            terms.append((weights * (gram * across).square()).sum())  # Eq. 5, over pairs i < j
        return share * torch.stack(terms).sum()

    @torch.no_grad()
    def measure(self, net: Network) -> dict[str, float]:
        cosines = [
            (gram * across / gram.diag().outer(gram.diag()).sqrt()).abs().max().item()
            for gram, across in _inner_products(net)
        ]
        return {"max_cosine": max(cosines)}

    def _fresh_path(self, layer: nn.Module) -> nn.Module:
        path = copy.deepcopy(layer)
        if isinstance(path, nn.Conv2d | nn.Linear):
            path.register_parameter("bias", None)
        initialise(path)
        if self.parallel_start:
            for own, common in zip(_weights(path), _weights(layer), strict=True):
                own.data.mul_(0.1).add_(common.data)
        elif self.close_start and isinstance(path, Block):
            nn.init.zeros_(path.body[-1].get_parameter("weight"))
        elif self.close_start and isinstance(path, PreActivationBlock):
            # Not 0, at which the ReLU that follows would pass no gradient.
            nn.init.constant_(path.body[1].get_parameter("weight"), 0.1)
        return path


def _weights(layer: nn.Module) -> list[Tensor]:
    return [part.weight for part in layer.modules() if isinstance(part, nn.Conv2d | nn.Linear)]


def _inner_products(net: Network) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each shape of weight in the branch, the Gram matrix (Eq. 3) and its pairs i < j.

    A residual block has two convolutions, and each is paired with both of another path's.
    """
    by_shape = defaultdict(list)
    for path in net.branch:
        for weight in _weights(path):
            by_shape[weight.shape].append(weight)
    for weights in by_shape.values():
        vectors = torch.stack(weights).flatten(1)
        owner = torch.arange(len(weights), device=vectors.device) // (len(weights) // net.paths)
        yield vectors @ vectors.T, owner[:, None] < owner[None, :]


@torch.no_grad()
def path_cosines(net: Network) -> Tensor:
    """Return [paths, paths]: the cosine between two paths' weights, each taken as one vector."""
    vectors = torch.stack([torch.cat([w.flatten() for w in _weights(p)]) for p in net.branch])
    vectors = nn.functional.normalize(vectors.double())
    return vectors @ vectors.T
