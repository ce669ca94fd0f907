"""Someone else's network as --arch: loaded as MODEL is, then fitted to the data's classes."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ompcli.archs import is_our_arch
from ompcli.archs.layers import BACKBONE, CLASSIFIER, Layers, layers_of
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions, flag
from ompcli.core.specs import Preprocessing
from ompcli.data.classes import is_unnamed, labels_by_name
from ompcli.data.split import Split
from ompcli.store.backbone import Backbone, example, replace_head
from ompcli.store.checkpoints import split_key
from ompcli.store.folder import OtherConfigError
from ompcli.store.forms import SCRIPT, form_of, given_for
from ompcli.store.hub import SCHEME
from ompcli.store.inputs import Images
from ompcli.store.model import ForeignModel, Original
from ompcli.store.resolve import load_model, resolve
from ompcli.store.traced import Traced
from ompcli.store.zoo import CONFIG

_OWN_OPTIONS = ("weights", "model_arg", "mean", "std", "input_scale")
_UNTRAINABLE = {"onnx": "an ONNX file", "torchscript": "TorchScript", "pt2": "an exported program"}


@dataclass(frozen=True)
class Trainable:
    """Someone else's network, with a head for the data's classes."""

    backbone: Backbone
    original: Original
    notes: tuple[str, ...]
    """What was done to it."""
    keeps_head: bool

    def layers(self) -> Layers:
        return {BACKBONE: self.backbone, CLASSIFIER: self.backbone.classifier()}


def spelled(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with those of someone else's network in one spelling, and paths whole."""
    (given,) = given_for([None], {**chosen, "weights": None})
    weights = chosen.get("weights") or []
    weights = [weights] if isinstance(weights, str | Path) else list(weights)
    if len(weights) > 1:
        raise InputError("a run starts from one checkpoint: give --weights once")
    own = {
        "arch": _whole_arch(chosen["arch"]) if "arch" in chosen else None,
        "weights": _whole_checkpoint(weights[0]) if weights else None,
        "model_arg": [f"{name}={value!r}" for name, value in sorted(given.model_arg.items())],
        "mean": ",".join(map(str, given.mean)),
        "std": ",".join(map(str, given.std)),
    }
    others = {name: value for name, value in chosen.items() if name not in own}
    return others | {name: value for name, value in own.items() if value}


def without_paths(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the `spelled` options that may hold a path, with its last part alone."""
    arch, names = options.get("arch", ""), dict[str, Any]()
    prefix, _, place = arch.partition(":")
    if form_of(arch) == "script":
        names["arch"] = Path(arch).name
    elif Path(place).is_absolute():
        names["arch"] = f"{prefix}:{Path(place).name}"
    if options.get("weights"):
        names["weights"] = Path(options["weights"]).name
    if options.get("model_arg"):
        names["model_arg"] = [re.sub(r"""[^'"]*[/\\]""", "", a) for a in options["model_arg"]]
    return names


def check_named(recorded: Mapping[str, Any], chosen: Mapping[str, Any], run: Path) -> None:
    """Refuse to go on with a run whose file the user has not named on this command."""
    arch = recorded.get("arch")
    if form_of(arch) == "script" and chosen.get("arch") != arch:
        raise InputError(
            f"{run} trains a network whose file runs only if you name it: if you trust it, add "
            f"--arch {arch}"
        )


def load_trainable(options: TrainOptions) -> ForeignModel | None:
    """Return the network of --arch, or None if a config alone describes it."""
    arch, form = options["arch"], form_of(options["arch"])
    if form in _UNTRAINABLE:  # Again, since a resumed run's options come from its record.
        raise _untrainable(arch, form)
    (given,) = given_for([arch], options)
    if options["from_scratch"] and given.weights:
        raise InputError("--from-scratch takes no --weights: drop one of them")
    if form == "folder" or (form in ("timm", "torchvision") and not given.weights):
        for name in (name for name in _OWN_OPTIONS if getattr(given, name)):
            forms = "file.py:Class, or timm:NAME with --weights"
            raise InputError(f"{flag(name)} is for --arch {forms}: drop it")
        return None
    if options["baseline"]:
        raise InputError("--baseline changes a network's layers: use it with another --arch")
    images = Images(options["data"], "train", options["image_size"], options["labels"])
    given = replace(given, to_train=True, from_scratch=options["from_scratch"])
    model = load_model(arch, images, given)
    assert isinstance(model, ForeignModel)
    return model


def in_its_order(train: Split, model: ForeignModel) -> Split:
    """Return the data with its classes in the order that the model names them in, if it does."""
    classes = model.config.classes
    if len(classes) == len(train.classes) and not is_unnamed(classes):
        with suppress(InputError):
            places = labels_by_name(list(train.classes), classes, train.name)
            if len(places.unique()) == len(classes):
                names = tuple(train.classes[place] for place in places.argsort())
                return replace(train, classes=names, labels=places[train.labels])
    return train


def fitted(model: ForeignModel, inputs: Preprocessing, classes: int) -> Trainable:
    """Make the model's network trainable, in place, for these images and this many classes."""
    assert model.original is not None
    network, had = model.original.network.float(), len(model.config.classes)
    kinds = (type(layer).__module__ for layer in network.modules())
    if any(".quantized" in kind for kind in kinds) or not list(network.parameters()):
        raise InputError(f"{model.name} is quantised, or has no weights: name its float network")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
        raise _untrainable(model.name, "torchscript")
    notes = [f"Start: {model.describe()}"]
    if count := _thaw(network, model.original.frozen):
        notes.append(f"Frozen layers are trained too: it has {count}")
    images = example(inputs)
    if had != classes:
        names = ", ".join(replace_head(network, images, classes))
        notes.append(f"Its head ({names}) is replaced by one for the data's {classes} classes")
    is_kept = had == classes and model.original.has_trained_head
    return Trainable(Backbone(network, images), model.original, tuple(notes), is_kept)


def _thaw(network: nn.Module, frozen: frozenset[nn.Parameter]) -> int:
    """Train all but frozen constants, such as a mean. Return how many layers were frozen."""
    thawed = 0
    for layer in network.modules():
        own = [each for each in layer.parameters(recurse=False) if each.is_floating_point()]
        is_layer = isinstance(getattr(layer, "weight", None), Tensor)
        thawed += is_layer and not frozen.isdisjoint(own)
        for parameter in own:
            parameter.requires_grad_(is_layer or parameter not in frozen)
    return thawed


def _whole_arch(arch: str) -> str:
    form, (prefix, _, place) = form_of(arch), arch.partition(":")
    if form in _UNTRAINABLE:
        raise _untrainable(arch, form)
    if match := SCRIPT.fullmatch(arch) if form == "script" else None:
        return os.path.abspath(Path(match[1]).expanduser()) + arch[match.end(1) :]  # noqa: PTH100
    if form in ("timm folder", "transformers"):
        return f"{prefix}:{_whole_place(place)}"
    path = Path(arch).expanduser()
    if form != "folder" or is_our_arch(arch):
        return arch
    if path.is_file() and path.suffix and path.name != CONFIG:
        raise InputError(f"{arch} holds no class: give --arch file.py:Class --weights {arch}")
    if not (arch.startswith(SCHEME) or (path / CONFIG).is_file() or path.name == CONFIG):
        return arch
    try:
        model = resolve(arch)
    except OtherConfigError as error:
        if error.library is None:
            raise
        return f"{error.library}:{_whole_place(arch)}"
    is_graph = layers_of(model.net, Traced)
    mend = "name the weights that its run gave back" if is_graph else "give it as --init"
    raise InputError(f"{arch} is a model that ompcli trained, and no --arch: {mend}")


def _whole_place(place: str) -> str:
    path = Path(place).expanduser()
    if not path.exists():
        return place.removeprefix(SCHEME)
    return str((path.parent if path.is_file() else path).resolve())


def _whole_checkpoint(reference: str | Path) -> str:
    file, key = split_key(reference)
    return os.path.abspath(file) + (key and f":{key}")  # noqa: PTH100


def _untrainable(name: str, form: str) -> InputError:
    return InputError(
        f"{name} is {_UNTRAINABLE[form]}, which cannot be trained: give the class that it came "
        "from, as --arch file.py:Class --weights FILE"
    )
