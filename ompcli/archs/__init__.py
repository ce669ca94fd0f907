"""The architectures, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from ompcli.archs.layers import Layers, Normalise, initialise, replace_layers
from ompcli.archs.libraries import find_foreign, is_foreign
from ompcli.archs.resnet import resnet
from ompcli.archs.vgg import vgg
from ompcli.core.errors import unknown
from ompcli.core.specs import ModelConfig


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
        raise unknown("architecture", name, [*ARCHS, "timm:NAME", "torchvision:NAME"])
    return ARCHS[name]


def build_layers(config: ModelConfig, pretrained: bool = False) -> Layers:
    """Return the model's layers before any defence has changed them.

    Their weights are fresh, but for a foreign backbone's with `pretrained`.
    """
    inputs = config.preprocessing
    if is_foreign(config.arch):
        layers = find_foreign(config.arch).layers(len(config.classes), pretrained)
    else:
        whole = nn.ModuleDict(find_arch(config.arch).layers(inputs.channels, len(config.classes)))
        initialise(whole)
        if config.activation == "silu":
            replace_layers(whole, nn.ReLU, lambda _: nn.SiLU())
        layers = dict(whole.items())
    return {"normalise": Normalise(inputs.mean, inputs.std), **layers} if inputs.mean else layers
