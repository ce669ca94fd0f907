"""Pre-activation ResNets (He et al., 2016) and WideResNets (Zagoruyko and Komodakis, 2016)."""

import re
from functools import partial

from torch import Tensor, nn

from ompcli.archs.base import Arch, Schedule
from ompcli.archs.layers import CLASSIFIER, Classifier, GlobalPool, Layers, initialised
from ompcli.core.errors import InputError

_DEEPEST, _WIDEST = 202, 32


class PreActivationBlock(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            nn.Conv2d(channels, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
        )
        reshapes = width != channels or stride != 1
        self.shortcut = nn.Conv2d(channels, width, 1, stride, bias=False) if reshapes else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activation(features)
        return self.body(activated).add_(self.shortcut(activated) if self.shortcut else features)


def pre_activation_resnet(
    stem: int, stem_stride: int, widths: tuple[int, ...], depth: int, channels: int, classes: int
) -> Layers:
    """Return a network of `depth` blocks a stage. Every stage but the first halves the side."""
    layers: Layers = {
        "conv1": nn.Conv2d(channels, stem, 2 + stem_stride, stem_stride, padding=1, bias=False)
    }
    channels = stem
    for stage, width in enumerate(widths, 1):
        for block in range(1, depth + 1):
            stride = 2 if stage > 1 and block == 1 else 1
            layers[f"block{stage}_{block}"] = PreActivationBlock(channels, width, stride)
            channels = width
    layers |= {"norm": nn.BatchNorm2d(channels), "relu": nn.ReLU(inplace=True)}
    return initialised(layers | {"pool": GlobalPool(), CLASSIFIER: Classifier(channels, classes)})


def _arch(stem: int, stem_stride: int, widths: tuple[int, ...], depth: int) -> Arch:
    return Arch(
        partial(pre_activation_resnet, stem, stem_stride, widths, depth),
        recipe=Schedule(44, 0.2, 128, "muon"),
        width=widths[0] // stem_stride**2,
        first="conv1",
        middle=f"block2_{min(2, depth)}",
        first_activation="block1_1",
    )


PRE_ACTIVATION_RESNETS = {"preact-resnet18": _arch(64, 1, (64, 128, 256, 512), 2)}


def wide_resnet(name: str) -> Arch | None:
    """Return wrn-DEPTH-WIDTH, or None for a name of another form.

    With the suffix -s2 the first convolution has stride 2, so that the rest costs a quarter.
    """
    if not (match := re.fullmatch(r"wrn-(\d{1,9})-(\d{1,9})(-s2)?", name)):
        return None
    depth, factor = int(match[1]), int(match[2])
    if depth % 6 != 4 or not 10 <= depth <= _DEEPEST or not 1 <= factor <= _WIDEST:
        raise InputError(
            f"there is no {name}: a WideResNet's depth is 10, 16, 22, 28... up to {_DEEPEST}, and "
            f"its width 1 to {_WIDEST}, as in wrn-28-10"
        )
    widths = (16 * factor, 32 * factor, 64 * factor)
    stem, stride = (widths[0], 2) if match[3] else (16, 1)
    return _arch(stem, stride, widths, (depth - 4) // 6)
