"""Turns --path into the models that are attacked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ompcli.archs.layers import Stochastic, layers_of
from ompcli.archs.network import Network
from ompcli.core.devices import exact_float32, has_bfloat16, pick_device
from ompcli.core.errors import InputError, unknown
from ompcli.core.options import CommonOptions
from ompcli.data.split import Split
from ompcli.models.attacked import AttackedModel
from ompcli.models.folding import Branched, MeanOfPaths, branched, classifier
from ompcli.models.graphs import ConversionError, with_gradients
from ompcli.models.modules import bears_bfloat16, few, from_module, observed, standalone
from ompcli.models.noisy import NoisyModel
from ompcli.models.random import RandomModel
from ompcli.store.adapter import TwoClasses, any_batch
from ompcli.store.model import ForeignModel, Model, OnnxModel, TorchModel
from ompcli.store.resolve import resolve_any
from ompcli.store.runtime import OnnxModule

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
class Classifiers:
    """An attacked model, and how its members become rows."""

    model: AttackedModel
    paths: tuple[int | str | None, ...]
    """The rows' paths: one per member, or "random" alone for their expectation."""


@dataclass(frozen=True)
class Selection:
    """What one value of --path asks for."""

    whole: Classifiers
    """Every member at once, with the stem run once: for scoring."""
    attacked: list[Classifiers]
    """What is attacked, in turn. Their members, in order, are those of `whole`."""
    why_no_gradients: str = ""
    """Said of an ONNX file that could not be converted."""


def select(
    net: Network,
    path: int | str,
    device: torch.device,
    batch_size: int | None = None,
    *,
    noise: bool = True,
) -> Selection:
    """Return what is attacked for a value that `parse_path` gave. Without `noise`, as exported."""

    def placed(module: nn.Module, members: int | str, *paths: int | str | None) -> Classifiers:
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if layers_of(module, Stochastic):
            return Classifiers(RandomModel(module, device, batch_size), paths)
        factor = noise_factor(net, members) if noise else None
        count = net.paths if members in ("each", "all", "random") else 1
        model = _attacked(module, factor, device, batch_size)
        return Classifiers(replace(model, width=net.width, members=count, replays=True), paths)

    if isinstance(path, int):
        whole = placed(classifier(net, path, noise=noise), path, path if net.has_paths else None)
        return Selection(whole, [whole])
    paths = branched(net)
    module = nn.Sequential(paths, MeanOfPaths()) if path == "ensemble" else paths
    whole = placed(module, path, *(range(net.paths) if path in ("each", "all") else [path]))
    if path != "each":
        return Selection(whole, [whole])
    attacked = [placed(Branched(paths.stem, [head]), p, p) for p, head in enumerate(paths.heads)]
    return Selection(whole, attacked)


def select_model(
    model: Model, path: int | str, split: Split, options: CommonOptions, *, noise: bool = True
) -> Selection:
    """Return what is attacked of any model, for images such as these."""
    device, batch_size = pick_device(options["device"]), options["batch_size"]
    if isinstance(model, TorchModel):
        return select(model.net, path, device, batch_size, noise=noise)
    if isinstance(model, ForeignModel):
        return alone(from_module(model.module, split[:8].images(), device, batch_size))
    assert isinstance(model, OnnxModel)
    insist, images = options["device"] != "auto", few(split[:8].images()).to(device)
    runtime = OnnxModule(model.graph, device, insist=insist, file=model.file, layout=model.layout)
    module: nn.Module = any_batch(runtime, model.before.to(device)(images), model.batch)
    try:
        module, fault = with_gradients(model, module, images), ""
    except ConversionError as error:
        fault = str(error)
    if model.one_output:
        module = TwoClasses(module, probability=model.one_output == "probability")
    module, factor = nn.Sequential(model.before, module, *model.after), runtime.logit_noise()
    if factor is not None:
        factor = nn.Sequential(*model.after)(factor[0].T).T[None]
    attacked = graph_model(module, factor, split, device, batch_size)
    attacked.has_gradients = not fault
    attacked.autocast = not fault and has_bfloat16(device) and bears_bfloat16(attacked, images)
    return replace(alone(attacked), why_no_gradients=fault)


def alone(attacked: AttackedModel) -> Selection:
    """Return the selection of a model without paths."""
    classifiers = Classifiers(attacked, (None,))
    return Selection(classifiers, [classifiers])


def graph_model(
    module: nn.Module,
    factor: Tensor | None,
    split: Split,
    device: torch.device,
    batch_size: int | None,
) -> AttackedModel:
    """Return a module that onnxruntime runs as a model to score. `factor` is its logits' noise."""
    attacked = _attacked(module, factor, device, batch_size)
    attacked.channels_last = attacked.has_gradients = False
    return observed(attacked, split[:8].images()) if factor is None else attacked


def noise_factor(net: Network, path: int | str) -> Tensor | None:
    """Return `Network.logit_noise` for the members that a value of --path has."""
    with torch.no_grad(), exact_float32():
        factors = net.logit_noise()
    if factors is None:
        return None
    if isinstance(path, int):
        return factors[path, None]
    return factors.mean(0, keepdim=True) if path == "ensemble" else factors


def _attacked(
    module: nn.Module, factor: Tensor | None, device: torch.device, batch_size: int | None
) -> AttackedModel:
    if factor is None:
        return AttackedModel(module, device, batch_size)
    return NoisyModel(module, device, batch_size, factor=factor)


def load(model: str | Path | None = None, *, path: int | str = 0) -> nn.Module:
    """Return one path of a model, or its "ensemble", as a frozen torch module on the CPU.

    It takes images [N, C, H, W] in 0 to 1 and gives logits [N, classes], free of any noise.
    """
    loaded = resolve_any(model)
    return plain_module(loaded, parse_path(path, loaded, ["ensemble"]))


def plain_module(model: Model, path: int | str) -> nn.Module:
    if isinstance(model, TorchModel):
        return classifier(model.net, path)
    if isinstance(model, ForeignModel):
        grey = torch.full((2, *model.config.preprocessing.shape), 0.5)
        return standalone(model.module, grey)[0].eval()
    raise InputError(f"{model.name} is an ONNX file: name the model that it came from")
