"""Turns --path into targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ompcli.archs.network import Network
from ompcli.devices import exact_float32
from ompcli.errors import InputError, unknown
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.resolve import resolve
from ompcli.targets.frozen import Branched, MeanOfPaths, branched, classifier
from ompcli.targets.noisy import NoisyTarget
from ompcli.targets.runtime import OnnxModule
from ompcli.targets.target import Target

MODES = ("each", "all", "random", "ensemble")


def parse_path(
    value: int | str, model: Model, modes: Sequence[str] = MODES, *, lenient: bool = False
) -> int | str:
    """Return a path's number or one of `modes`.

    Without paths, every mode is path 0. With `lenient`, so is every number: one value of --path
    then serves several models.
    """
    text, count = str(value).strip().lower(), model.paths or 1
    if text in modes or (lenient and not model.paths and text.isdecimal()):
        return text if model.paths else 0
    if not text.removeprefix("-").isdecimal():
        raise unknown("path", value, ["0" if count == 1 else f"0 to {count - 1}", *modes])
    if not 0 <= int(text) < count:
        held = f"{count} paths" if count > 1 else "one path"
        mend = f"choose from 0 to {count - 1}" if count > 1 else "use path 0"
        raise InputError(
            f"there is no path {text}: {model.name} has {held}, counted from 0; {mend}"
        )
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

    def aim(module: nn.Module, members: int | str, *paths: int | str | None) -> Aim:
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Aim(_target(module, noise_factor(net, members), device, batch_size), paths)

    if isinstance(path, int):
        whole = aim(classifier(net, path), path, path if net.has_paths else None)
        return Selection(whole, [whole])
    paths = branched(net)
    module = nn.Sequential(paths, MeanOfPaths()) if path == "ensemble" else paths
    whole = aim(module, path, *(range(net.paths) if path in ("each", "all") else [path]))
    if path != "each":
        return Selection(whole, [whole])
    aims = [aim(Branched(paths.stem, [head]), p, p) for p, head in enumerate(paths.heads)]
    return Selection(whole, aims)


def scorer(
    model: Model, path: int | str, device: torch.device, batch_size: int | None, insist: bool
) -> Aim:
    """Return any model as a target to score on. `insist` is `OnnxModule`'s."""
    if isinstance(model, TorchModel):
        return select(model.net, path, device, batch_size).whole
    assert isinstance(model, OnnxModel)
    module = OnnxModule(model.file, device, insist=insist)
    return Aim(_target(module, module.logit_noise(), device, batch_size), (None,))


def noise_factor(net: Network, path: int | str) -> Tensor | None:
    """Return `Network.logit_noise` for the members that a value of --path has."""
    with torch.no_grad(), exact_float32():
        factors = net.logit_noise()
    if factors is None:
        return None
    if isinstance(path, int):
        return factors[path, None]
    return factors.mean(0, keepdim=True) if path == "ensemble" else factors


def _target(
    module: nn.Module, factor: Tensor | None, device: torch.device, batch_size: int | None
) -> Target:
    if factor is None:
        return Target(module, device, batch_size)
    return NoisyTarget(module, device, batch_size, factor=factor)


def load(model: str | Path | None = None, *, path: int | str = 0) -> nn.Module:
    """Return one path of a model, or its "ensemble", as a frozen torch module on the CPU.

    It takes images [N, C, H, W] in 0 to 1 and gives logits [N, classes], free of any noise.
    """
    loaded = resolve(model)
    return classifier(loaded.net, parse_path(path, loaded, ["ensemble"]))
