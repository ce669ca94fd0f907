"""The architectures, by name."""

from collections.abc import Callable

from torch import nn

from ompcli.archs.base import Arch
from ompcli.archs.layers import CLASSIFIER, Classifier, Layers, Normalise, replace_layers
from ompcli.archs.libraries import find_foreign, is_foreign
from ompcli.archs.resnet import RESNETS
from ompcli.archs.vgg import VGGS
from ompcli.archs.wide_resnet import PRE_ACTIVATION_RESNETS, wide_resnet
from ompcli.core.entry_points import load_entry_point
from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig

ARCHS = VGGS | RESNETS | PRE_ACTIVATION_RESNETS
Own = Callable[[], Layers]
"""Gives the layers of a network that its config alone does not describe."""


def is_our_arch(name: str) -> bool:
    return name in ARCHS or wide_resnet(name) is not None


def find_arch(name: str) -> Arch:
    """Return one of our architectures, or one that an installed package has registered."""
    if built_in := ARCHS.get(name) or wide_resnet(name):
        return built_in
    ours = [
        *ARCHS,
        "wrn-DEPTH-WIDTH",
        "timm:NAME",
        "torchvision:NAME",
        "transformers:NAME",
        "file.py:Class",
    ]
    arch = load_entry_point("ompcli.archs", "architecture", name, ours)
    if not isinstance(arch, Arch):
        raise InputError(f"the entry point '{name}' is no architecture: point it at an Arch")
    return arch


def build_layers(config: ModelConfig, pretrained: bool = False, own: Own | None = None) -> Layers:
    """Return the model's layers before any defence has changed them.

    Their weights are fresh, but for a library's backbone with `pretrained`, and for `own`.
    """
    inputs, classes = config.preprocessing, len(config.classes)
    if own:
        layers = own()
    elif is_foreign(config.arch):
        layers = find_foreign(config.arch, inputs.shape[1:]).layers(classes, pretrained)
    else:
        whole = nn.ModuleDict(find_arch(config.arch).layers(inputs.channels, classes))
        if config.activation == "silu":
            replace_layers(whole, nn.ReLU, lambda _: nn.SiLU())
        layers = dict(whole.items())
        if list(layers)[-1:] != [CLASSIFIER] or not isinstance(layers[CLASSIFIER], Classifier):
            raise InputError(
                f"{config.arch} has no classifier: end its layers with a Classifier "
                f"named '{CLASSIFIER}'"
            )
    return {"normalise": Normalise(inputs.mean, inputs.std), **layers} if inputs.mean else layers


def feature_width(name: str) -> int | None:
    """Return `Arch.width`. A library's network states none."""
    return None if is_foreign(name) else find_arch(name).width
