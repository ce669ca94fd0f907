"""VGG for small images, with BatchNorm and a single linear layer (Simonyan and Zisserman, 2015)."""

from functools import partial

from torch import nn

from ompcli.archs.base import Arch, Schedule
from ompcli.archs.layers import CLASSIFIER, Classifier, GlobalPool, Layers, initialised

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
    return initialised(layers | {"pool": GlobalPool(), CLASSIFIER: Classifier(channels, classes)})


def _arch(*depths: int) -> Arch:
    return Arch(
        partial(vgg, depths),
        recipe=Schedule(25, 0.05, 128, "muon"),
        paper_recipe=Schedule(200, 0.05, 512, milestones=(60 / 200, 120 / 200, 160 / 200)),
        width=_WIDTHS[0],
        first="conv1",
        middle=f"conv{depths[0] + 1}",  # The one after the first pooling (the OMP paper's A.2).
        first_activation="relu1",
        in_omp_paper=True,
    )


VGGS = {
    "vgg11": _arch(1, 1, 2, 2, 2),
    "vgg13": _arch(2, 2, 2, 2, 2),
    "vgg16": _arch(2, 2, 3, 3, 3),
    "vgg19": _arch(2, 2, 4, 4, 4),
}
