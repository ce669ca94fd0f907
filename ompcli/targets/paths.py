"""Turns --path into targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ompcli.archs.network import Network
from ompcli.errors import InputError, unknown
from ompcli.store.resolve import resolve
from ompcli.targets.frozen import Branched, MeanOfPaths, branched, classifier
from ompcli.targets.target import Target

MODES = ("each", "all", "random", "ensemble")


def parse_path(value: int | str, net: Network, modes: Sequence[str] = MODES) -> int | str:
    """Return a path's number or one of `modes`. Without paths, every mode is path 0."""
    text = str(value).strip().lower()
    if text in modes:
        return text if net.has_paths else 0
    if not text.removeprefix("-").isdecimal():
        raise unknown("--path", value, ["0", *modes] if net.paths == 1 else ["0", "1", *modes])
    if not 0 <= int(text) < net.paths:
        held = f"{net.paths} paths" if net.paths > 1 else "one path"
        mend = f"choose from 0 to {net.paths - 1}" if net.paths > 1 else "use --path 0"
        raise InputError(f"there is no path {text}: the model has {held}, counted from 0; {mend}")
    return int(text)


@dataclass(frozen=True)
class Aim:
    """A target, and how its members become rows."""

    target: Target
    paths: tuple[int | str | None, ...]
    """The rows' paths: one per member, or "random" alone for their expectation."""


@dataclass(frozen=True)
class Selection:
    """What one value of --path asks for."""

    whole: Aim
    """Every member at once, with the stem run once: for scoring."""
    aims: list[Aim]
    """What is attacked, in turn. Their members, in order, are those of `whole`."""


def select(
    net: Network, path: int | str, device: torch.device, batch_size: int | None = None
) -> Selection:
    """Return the targets for a value that `parse_path` gave."""

    def aim(module: nn.Module, *paths: int | str | None) -> Aim:
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Aim(Target(module, device, batch_size), paths)

    if isinstance(path, int):
        whole = aim(classifier(net, path), path if net.has_paths else None)
        return Selection(whole, [whole])
    paths = branched(net)
    if path == "ensemble":
        whole = aim(nn.Sequential(paths, MeanOfPaths()), path)
    elif path == "random":
        whole = aim(paths, path)
    else:
        whole = aim(paths, *range(net.paths))
    if path != "each":
        return Selection(whole, [whole])
    return Selection(whole, [aim(Branched(paths.stem, [h]), p) for p, h in enumerate(paths.heads)])


def load(model: str | Path | None = None, *, path: int | str = 0) -> nn.Module:
    """Return one path of a model, or its "ensemble", as a frozen torch module on the CPU.

    It takes images [N, C, H, W] in 0 to 1 and gives logits [N, classes].
    """
    net = resolve(model).net
    return classifier(net, parse_path(path, net, ["ensemble"]))
