"""torch.compile for a long run on a GPU. It fuses BatchNorm, activations and shortcuts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ompcli.archs.network import Network


class Compiled:
    """A network's forward pass, compiled for batches of one size."""

    def __init__(self, net: Network, batch_size: int) -> None:
        self._net, self._batch_size = net, batch_size
        self._forward = torch.compile(net.forward, dynamic=False)

    def __call__(self, images: Tensor, paths: Sequence[int]) -> Tensor:
        if len(images) != self._batch_size:
            return self._net(images, paths)
        images = images.contiguous(memory_format=torch.channels_last)  # Or each layout compiles.
        with _weights_fixed(self._net, images.requires_grad):
            return self._forward(images, tuple(paths))


@contextmanager
def _weights_fixed(net: Network, wanted: bool) -> Iterator[None]:
    """A compiled backward pass gives every gradient, and an adversary needs only the images'."""
    weights = [each for each in net.parameters() if wanted and each.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
