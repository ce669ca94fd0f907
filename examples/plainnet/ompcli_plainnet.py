"""An architecture outside ompcli: three convolutions with GroupNorm."""

from torch import nn

from ompcli.archs.base import Arch, Schedule
from ompcli.archs.layers import Classifier, GlobalPool


def layers(channels, classes):
    named = {}
    for name, width, stride in (("stem", 16, 1), ("middle", 32, 2), ("top", 64, 2)):
        named[name] = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        named[f"{name}_norm"] = nn.GroupNorm(4, width)
        named[f"{name}_activation"] = nn.ReLU()
        channels = width
    return named | {"pool": GlobalPool(), "linear": Classifier(channels, classes)}


PLAINNET = Arch(
    layers,
    recipe=Schedule(epochs=20, lr=0.01, batch_size=32, optimiser="adam"),
    width=16,
    first="stem",
    middle="middle",
    first_activation="stem_activation",
)
