"""timm's and torchvision's networks as MODEL: pretrained, from a checkpoint or from a folder."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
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
from ompcli.store.adapter import adapted, freeze_in_place, frozen_parameters
from ompcli.store.checkpoints import Checkpoint
from ompcli.store.forms import Given
from ompcli.store.hub import explained
from ompcli.store.model import ForeignModel, Original
from ompcli.store.origins import origin, saved_origin
from ompcli.store.zoo import CONFIG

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
    reference: str, source: str, revision: str | None, image_size: int | None, given: Given
) -> ForeignModel:
    """Return what timm saved in a folder, or pushed to a repository."""
    timm, folder = needing("timm", "timm"), Path(source).expanduser()
    create = partial(_saved_timm, reference, source, revision, not given.from_scratch)
    network, arguments = create(), {}
    facts, has_head = network.pretrained_cfg, bool(network.num_classes)
    if not (has_head or given.to_train):
        raise no_classifier(reference)
    if image_size and facts.get("fixed_input_size") and given.to_train:
        arguments["img_size"] = image_size
        network = create(**arguments)
    if not has_head:
        network.reset_classifier(2)
    settings = timm.data.resolve_data_config(pretrained_cfg=facts)
    inputs = _timm_inputs({"resizes": True, "resize_first": True}, settings, image_size)
    names = facts.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    more: dict[str, Any] = {}
    if given.to_train:
        from huggingface_hub import hf_hub_download  # Slow to import.

        file = (
            folder / CONFIG
            if folder.is_dir()
            else hf_hub_download(source, CONFIG, revision=revision)
        )
        arguments = json.loads(Path(file).read_bytes()).get("model_args", {}) | arguments
        more = {"library": "timm", "save": partial(_save_timm, arguments)}
        more["has_trained_head"] = has_head and not given.from_scratch
        if not given.from_scratch:
            more["origin"] = saved_origin(source, revision, facts.get("license"))
    return library_model(reference, network, inputs, names, files_in(folder), **more)


def _saved_timm(
    reference: str, source: str, revision: str | None, pretrained: bool, **arguments: Any
) -> Any:
    create = partial(needing("timm", "timm").create_model, pretrained=pretrained, **arguments)
    if not (folder := Path(source).expanduser()).is_dir():
        check_repository(source)
        with explained(reference):
            return create(f"hf-hub:{source}" + (f"@{revision}" if revision else ""))
    try:
        return create(f"local-dir:{folder}")
    except Exception as error:  # timm passes on those of its readers.
        raise InputError(
            f"timm cannot load {folder} ({first_line(error)}): name a folder with the "
            "config.json and the weights that timm saved"
        ) from None


def _save_timm(arguments: dict[str, Any], network: Any, config: ModelConfig, folder: Path) -> None:
    inputs, count = config.preprocessing, len(config.classes)
    stale = ("label_names", "label_descriptions", "label_offset", "test_input_size")
    facts = {key: value for key, value in network.pretrained_cfg.items() if key not in stale}
    size = (len(inputs.mean), inputs.height, inputs.width)
    network.pretrained_cfg = facts | {"input_size": size, "num_classes": count}
    labels = {"num_classes": count, "label_names": list(config.classes)}
    arguments = {key: value for key, value in arguments.items() if key != "num_classes"}
    needing("timm", "timm").models.save_for_hf(
        network, folder, labels, model_args=arguments, safe_serialization=True
    )


def library_model(
    name: str,
    network: nn.Module,
    inputs: Preprocessing,
    names: Sequence[str] = (),
    sources: Sequence[Path] = (),
    facts: Sequence[str] = (),
    **original: Any,
) -> ForeignModel:
    """Return a network that takes images normalised as `inputs` say, as a model.

    The other keywords are fields of its `Original`.
    """
    frozen = frozen_parameters(network)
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
        original=Original(network, frozen, inputs, **original),
    )


def files_in(folder: Path) -> list[Path]:
    """Return the files of a library's folder that a model is read from."""
    kinds = (".json", ".safetensors", ".bin", ".pth")
    return [file for file in folder.glob("*") if file.suffix in kinds]


def check_repository(source: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", source):
        raise InputError(f"there is no folder at '{source}': name one, or owner/repo on the Hub")


def no_classifier(reference: str) -> InputError:
    return InputError(
        f"{reference} has weights with no classifier, so it gives features and not classes: choose "
        f"fine-tuned weights, or train one with ompcli train --arch {reference}"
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
    taken = checkpoint.fill(network, given.to_train)
    settings["input_size"] = channels, height, width
    if given.normalises:
        settings["mean"], settings["std"] = given.normalisation(channels)
    inputs = _timm_inputs(inputs.model_dump(), settings, image_size)
    said = (given if given.normalises else Given(mean=inputs.mean, std=inputs.std)).describe()
    return library_model(
        reference,
        network,
        inputs,
        (),
        [checkpoint.file],
        [taken, *said],
        origin=origin(checkpoint.file.name),
        has_trained_head=not checkpoint.new_head,
    )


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
