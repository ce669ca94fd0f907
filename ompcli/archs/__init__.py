"""The architectures, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ompcli.archs.layers import Layers, Normalise, initialise
from ompcli.archs.resnet import resnet
from ompcli.archs.vgg import vgg
from ompcli.errors import unknown
from ompcli.specs import ModelConfig


@dataclass(frozen=True)
class Arch:
    family: str
    layers: Callable[[int, int], Layers]
    """Takes the numbers of channels and of classes."""
    middle: str
    """The layer that the paper calls the middle (A.2)."""


ARCHS = {
    "vgg11": Arch("vgg", partial(vgg, (1, 1, 2, 2, 2)), "conv2"),
    "vgg13": Arch("vgg", partial(vgg, (2, 2, 2, 2, 2)), "conv3"),
    "vgg16": Arch("vgg", partial(vgg, (2, 2, 3, 3, 3)), "conv3"),
    "vgg19": Arch("vgg", partial(vgg, (2, 2, 4, 4, 4)), "conv3"),
    "resnet18": Arch("resnet", partial(resnet, (64, 128, 256, 512), 2, True), "block2_2"),
    "resnet20": Arch("resnet", partial(resnet, (16, 32, 64), 3, False), "block2_2"),
    "resnet32": Arch("resnet", partial(resnet, (16, 32, 64), 5, False), "block2_2"),
}


def find_arch(name: str) -> Arch:
    if name not in ARCHS:
        raise unknown("architecture", name, ARCHS)
    return ARCHS[name]


def build_layers(config: ModelConfig) -> Layers:
    """Return the model's layers, freshly initialised, before any defence has changed them."""
    inputs = config.preprocessing
    layers = find_arch(config.arch).layers(inputs.channels, len(config.classes))
    for layer in layers.values():
        initialise(layer)
    return {"normalise": Normalise(inputs.mean, inputs.std), **layers} if inputs.mean else layers
