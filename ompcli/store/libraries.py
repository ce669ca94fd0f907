"""timm's and torchvision's networks as MODEL: pretrained, from a checkpoint or from a folder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from ompcli.archs.layers import Normalise
from ompcli.archs.libraries import find_foreign
from ompcli.core.errors import InputError, first_line, needing
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.classes import imagenet_classes, numbered_classes
from ompcli.store.adapter import adapted, freeze_in_place
from ompcli.store.checkpoints import Checkpoint
from ompcli.store.forms import Given
from ompcli.store.hub import explained
from ompcli.store.model import ForeignModel

_TIMM_ARGUMENTS = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")


def load_library_model(reference: str, image_size: int | None, given: Given) -> ForeignModel:
    """Return timm:NAME or torchvision:NAME, with its normalisation so that radii stay in pixels."""
    foreign = find_foreign(reference, (image_size, image_size) if image_size else None)
    inputs = foreign.preprocessing.model_copy(update={"resize_first": True})
    if given.weights:
        return _from_checkpoint(reference, inputs, image_size, given)
    given.only(f"{reference}, without --weights,")
    trained = _timm_classes(reference) if reference.startswith("timm:") else None
    if trained == 0:  # Before a download that would be in vain.
        raise no_classifier(reference)
    model = library_model(reference, foreign.build(pretrained=True), inputs)
    if trained not in (None, len(model.config.classes)):  # timm then makes a fresh head.
        raise no_classifier(reference)
    return model


def load_timm_folder(
    reference: str, source: str, revision: str | None, image_size: int | None
) -> ForeignModel:
    """Return what timm saved in a folder, or pushed to a repository."""
    timm, folder = needing("timm", "timm"), Path(source).expanduser()
    if folder.is_dir():
        try:
            network = timm.create_model(f"local-dir:{folder}", pretrained=True)
        except Exception as error:  # timm passes on those of its readers.
            raise InputError(
                f"timm cannot load {folder} ({first_line(error)}): name a folder with the "
                "config.json and the weights that timm saved"
            ) from None
    else:
        check_repository(source)
        with explained(reference):
            name = f"hf-hub:{source}" + (f"@{revision}" if revision else "")
            network = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        raise no_classifier(reference)
    facts = network.pretrained_cfg
    settings = timm.data.resolve_data_config(pretrained_cfg=facts)
    inputs = _timm_inputs({"resizes": True, "resize_first": True}, settings, image_size)
    names = facts.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    return library_model(reference, network, inputs, names, files_in(folder))


def library_model(
    name: str,
    network: nn.Module,
    inputs: Preprocessing,
    names: Sequence[str] = (),
    sources: Sequence[Path] = (),
    facts: Sequence[str] = (),
) -> ForeignModel:
    """Return a network that takes images normalised as `inputs` say, as a model."""
    before = Normalise(inputs.mean, inputs.std)
    zeros = before(torch.zeros(1, *inputs.shape))
    classifier, count = adapted(freeze_in_place(network), zeros)
    classes = tuple(map(str, names)) if len(names) == count else numbered_classes(count)
    if count == 1000 and not names:
        classes = imagenet_classes()
    return ForeignModel(
        name=name,
        config=ModelConfig(arch=name, classes=classes, preprocessing=inputs),
        module=nn.Sequential(before, classifier),
        sources=tuple(sources),
        facts=tuple(facts),
    )


def files_in(folder: Path) -> list[Path]:
    """Return the files of a library's folder that a model is read from."""
    kinds = (".json", ".safetensors", ".bin", ".pth")
    return [file for file in folder.glob("*") if file.suffix in kinds]


def check_repository(source: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", source):
        raise InputError(f"there is no folder at '{source}': name one, or owner/repo on the Hub")


def no_classifier(reference: str) -> InputError:
    trainable = f", or train one with ompcli train --arch {reference}"
    return InputError(
        f"{reference} has weights with no classifier, so it gives features and not classes: choose "
        f"fine-tuned weights{trainable if re.fullmatch(r'timm:[^/]+', reference) else ''}"
    )


def _timm_classes(reference: str) -> int:
    """Return the number of classes that the head in a timm checkpoint was trained for."""
    facts = needing("timm", "timm").get_pretrained_cfg(reference.removeprefix("timm:"))
    # The image tower of CLIP or PE ends in an embedding, whose width timm gives as its classes.
    is_tower = re.search("clip|_pe_", f"{reference}.{facts.tag}") and facts.num_classes % 128 == 0
    return 0 if is_tower else facts.num_classes - (facts.label_offset or 0)


def _from_checkpoint(
    reference: str, inputs: Preprocessing, image_size: int | None, given: Given
) -> ForeignModel:
    """Return the network with the checkpoint's head, and the images of timm's training script."""
    assert given.weights is not None
    checkpoint, (library, _, name) = Checkpoint(given.weights), reference.partition(":")
    script = checkpoint.settings("args") if library == "timm" else {}
    settings = {key: script[key] for key in _TIMM_ARGUMENTS if script.get(key)}
    side = given.model_arg.get("img_size") or script.get("img_size")
    image_size = image_size or (side if isinstance(side, int) else None)
    channels, height, width = settings.get("input_size", inputs.shape)
    arguments: dict[str, Any] = {}
    if library == "timm":
        timm = needing("timm", "timm")
        build, facts = timm.create_model, timm.get_pretrained_cfg(name)
        first, last = (
            n if isinstance(n, str) else n[0] for n in (facts.first_conv, facts.classifier)
        )
        stem = checkpoint.shape_of(f"{first}.weight")
        channels = 1 if stem and stem[1] == 1 else script.get("in_chans") or channels
        arguments["in_chans"] = channels = given.model_arg.get("in_chans", channels)
        size = (image_size or height, image_size or width)
        if facts.fixed_input_size and size != tuple(facts.input_size[1:]):
            arguments["img_size"] = size[0] if size[0] == size[1] else size
    else:
        from torchvision import models

        build = models.get_model
        with torch.device("meta"):
            weights = build(name).named_parameters()
        last = [key for key, weight in weights if weight.ndim > 1][-1].removesuffix(".weight")
    if head := checkpoint.shape_of(f"{last}.weight"):
        arguments["num_classes"] = head[0]
    try:
        with torch.random.fork_rng(devices=[]):
            network = build(name, **arguments | given.model_arg)
    except Exception as error:  # Each network checks its arguments in its own way.
        raise InputError(
            f"{library} cannot build {name} ({first_line(error)}): check --model-arg"
        ) from None
    taken = checkpoint.fill(network)
    settings["input_size"] = channels, height, width
    if given.normalises:
        settings["mean"], settings["std"] = given.normalisation(channels)
    inputs = _timm_inputs(inputs.model_dump(), settings, image_size)
    said = (given if given.normalises else Given(mean=inputs.mean, std=inputs.std)).describe()
    return library_model(reference, network, inputs, (), [checkpoint.file], [taken, *said])


def _timm_inputs(
    usual: dict[str, Any], settings: Mapping[str, Any], image_size: int | None
) -> Preprocessing:
    """Return the usual preprocessing, with the settings that timm has under names of its own."""
    channels, height, width = settings["input_size"]
    fields = usual | {key: settings[key] for key in ("mean", "std", "crop_mode") if key in settings}
    fields |= {"channels": channels, "height": image_size or height, "width": image_size or width}
    for key in ("mean", "std"):
        values = tuple(fields[key])
        if len(values) != channels:  # One for all, or those of colour for a grey network.
            fields[key] = (sum(values) / len(values),) * channels
    if "crop_pct" in settings:
        fields["crop"] = min(1, settings["crop_pct"])
    if "interpolation" in settings:
        fields["interpolation"] = settings["interpolation"].replace("random", "bicubic")
    try:
        return Preprocessing.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"the model has a bad {fault['loc'][0]}: {fault['msg']}") from None
