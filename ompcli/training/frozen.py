"""--freeze on fixed images: the features are computed once, and the head trains on them alone."""

from dataclasses import replace

import torch

from ompcli.archs.layers import GlobalPool
from ompcli.archs.network import Network
from ompcli.core.devices import batch_size_for
from ompcli.data.split import Split


def head_of(net: Network) -> Network:
    """Return a network of the head's own layers, which takes features [batch, features, 1, 1]."""
    head = net.layers[net.head_start :]
    return Network({"pool": GlobalPool(), **dict(head.named_children())})


@torch.no_grad()
def as_features(split: Split, net: Network, device: torch.device) -> Split:
    extractor = net.to(device).eval().layers[: net.head_start]
    chunks = split.chunks(batch_size_for(device, split.shape, net.width))
    images = (chunk.images().to(device, memory_format=torch.channels_last) for chunk in chunks)
    return replace(split, pixels=torch.cat([extractor(x).cpu() for x in images])[:, :, None, None])
