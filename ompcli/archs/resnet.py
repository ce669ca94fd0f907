"""ResNets for small images (He et al., 2016)."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from ompcli.archs.base import Arch, Schedule
from ompcli.archs.layers import CLASSIFIER, Classifier, GlobalPool, Layers, initialised


class PaddedShortcut(nn.Module):
    """Takes every second pixel, and appends zero channels after the real ones."""

    def __init__(self, extra: int) -> None:
        super().__init__()
        self.extra = extra

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad:  # As in GlobalPool.
            taken = features.permute(0, 2, 3, 1)[:, ::2, ::2]
            return functional.pad(taken, (0, self.extra)).permute(0, 3, 1, 2)
        return functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra))


class Block(nn.Module):
    def __init__(self, channels: int, width: int, project: bool) -> None:
        super().__init__()
        widens = width != channels
        self.body = nn.Sequential(
            nn.Conv2d(channels, width, 3, 2 if widens else 1, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.activation = nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential()
        if widens and project:
            self.shortcut.append(nn.Conv2d(channels, width, 1, 2, bias=False))
            self.shortcut.append(nn.BatchNorm2d(width))
        elif widens:
            self.shortcut.append(PaddedShortcut(width - channels))

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.body(features).add_(self.shortcut(features)))


def resnet(
    widths: tuple[int, ...], depth: int, project: bool, channels: int, classes: int
) -> Layers:
    """Return a ResNet of `depth` blocks a stage. With `project`, its shortcuts have weights."""
    layers: Layers = {
        "conv1": nn.Conv2d(channels, widths[0], 3, padding=1, bias=False),
        "norm1": nn.BatchNorm2d(widths[0]),
        "relu1": nn.ReLU(inplace=True),
    }
    channels = widths[0]
    for stage, width in enumerate(widths, 1):
        for block in range(1, depth + 1):
            layers[f"block{stage}_{block}"] = Block(channels, width, project)
            channels = width
    return initialised(layers | {"pool": GlobalPool(), CLASSIFIER: Classifier(channels, classes)})


def _arch(widths: tuple[int, ...], depth: int, *, project: bool, in_omp_paper: bool) -> Arch:
    return Arch(
        partial(resnet, widths, depth, project),
        recipe=Schedule(44, 0.2, 128, "muon"),
        paper_recipe=Schedule(350, 0.1, 512, milestones=(150 / 350, 250 / 350)),
        width=widths[0],
        first="conv1",
        middle="block2_2",
        first_activation="relu1",
        in_omp_paper=in_omp_paper,
    )


RESNETS = {
    "resnet18": _arch((64, 128, 256, 512), 2, project=True, in_omp_paper=False),
    "resnet20": _arch((16, 32, 64), 3, project=False, in_omp_paper=True),
    "resnet32": _arch((16, 32, 64), 5, project=False, in_omp_paper=True),
}
