"""VGG for small images, with BatchNorm and a single linear layer (Simonyan and Zisserman, 2015)."""

from torch import nn

from ompcli.archs.layers import Classifier, GlobalPool, Layers

_WIDTHS = (64, 128, 256, 512, 512)


def vgg(depths: tuple[int, ...], channels: int, classes: int) -> Layers:
    """Return a VGG with this many convolutions in each of its five stages."""
    layers: Layers = {}
    number = 0
    for stage, (width, depth) in enumerate(zip(_WIDTHS, depths, strict=True), 1):
        for _ in range(depth):
            number += 1
            layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, padding=1)
            layers[f"norm{number}"] = nn.BatchNorm2d(width)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
            channels = width
        # Rounding up lets 28 pixels survive five halvings, and changes nothing at 32.
        layers[f"pool{stage}"] = nn.MaxPool2d(2, ceil_mode=True)
    return layers | {"pool": GlobalPool(), "linear": Classifier(channels, classes)}
