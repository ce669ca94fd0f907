"""From the options and the data to the model that a run trains."""

import math
from typing import Any

import torch

from ompcli.archs.libraries import find_foreign, is_foreign
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions
from ompcli.core.specs import SMALLEST_IMAGE, ModelConfig, Preprocessing
from ompcli.data import is_folder, is_named, natural_shape
from ompcli.data.holdout import record_files, split_digests
from ompcli.data.split import Split
from ompcli.defences import find_baseline
from ompcli.defences.base import Defence
from ompcli.defences.omp import Omp, omp_layer
from ompcli.defences.wca import Wca
from ompcli.store.model import ForeignModel, TorchModel
from ompcli.training.recipes import Recipe

_LARGEST_UNASKED = 64
"""The side that a folder's photos get, at most, for a network that starts from nothing."""


def input_design(
    options: TrainOptions, init: TorchModel | None, format_2: bool = False
) -> Preprocessing:
    """Return the images that the run trains on, and the normalisation of any inherited weights."""
    data, side = options["data"] or "", options["image_size"]
    channels, height, width = natural_shape(
        data, "train", format_2=format_2, labels=options["labels"]
    )
    source = None
    if is_foreign(options["arch"]):
        source = init.config.preprocessing if init else find_foreign(options["arch"]).preprocessing
        if channels not in (1, 3):
            raise InputError(f"{options['arch']} takes grey or colour images, not {channels} bands")
        if is_folder(data):
            side = side or source.height
    elif init:
        source = init.config.preprocessing
        if source.channels != channels:
            raise InputError(
                f"--init {init.name} takes {source.channels}-channel images and the data has "
                f"{channels}: choose a model or --data that fits"
            )
    if is_folder(data):
        side = side or max(SMALLEST_IMAGE, min(_LARGEST_UNASKED, height, width))
    elif not side and min(height, width) < SMALLEST_IMAGE:
        raise InputError(
            f"{data} has images of {height}x{width}: give --image-size {SMALLEST_IMAGE} or more"
        )
    return Preprocessing(
        channels=channels,
        height=side or height,
        width=side or width,
        resizes=bool(side) and not is_folder(data),
        pixel_max=options["pixel_max"] or (source.pixel_max if source else None),
        rounds_to_8_bits=format_2 and not is_named(data),
        **source.model_dump(include={"mean", "std", "interpolation"}) if source else {},
    )


def own_inputs(options: TrainOptions, model: ForeignModel) -> Preprocessing:
    """Return the images that someone else's network is trained on: those that it takes."""
    assert model.original is not None
    inputs, data = model.original.inputs, options["data"] or ""
    if len(inputs.mean) == 3 and natural_shape(data, "train", labels=options["labels"])[0] == 1:
        inputs = inputs.model_copy(update={"channels": 1})
    return inputs.with_pixel_max(options["pixel_max"])


def design(
    options: TrainOptions,
    recipe: Recipe,
    train: Split,
    inputs: Preprocessing,
    init: TorchModel | None,
) -> ModelConfig:
    if len(train.classes) < 2:
        raise InputError(f"{train.name} has one class: a classifier needs at least two")
    # Only the OMP authors left their input as it was.
    is_settled = inputs.mean or init or is_foreign(options["arch"])
    if not is_settled and (options["wca"] or not recipe.as_published):
        inputs = _normalised(inputs, train)
    if train.white > 255:
        inputs = inputs.with_pixel_max(train.white)
    return ModelConfig(
        arch=options["arch"],
        activation=recipe.activation,
        classes=train.classes,
        preprocessing=inputs,
        defences=_defences(options, recipe, train),
        data=train.name if is_named(options["data"] or "") else None,
        training_files=record_files(split_digests(train), init.training_files() if init else None),
    )


def _defences(options: TrainOptions, recipe: Recipe, train: Split) -> dict[str, dict[str, Any]]:
    defences: dict[str, Defence] = {}
    classes, steps = len(train.classes), recipe.epochs * len(train) // recipe.batch_size
    if options["baseline"]:
        defences[options["baseline"]] = find_baseline(options["baseline"])()
    if options["wca"]:
        defences["wca"] = Wca(
            noise=options["wca"],
            features=options["wca_features"] or (32 if classes <= 10 else 256),
            loss=options["wca_loss"],
            # The noise's own terms then curve by 4/3, which SGD follows at any usual rate.
            trace=None if recipe.as_published else 3.0 * classes,
        )
    if layer := omp_layer(options["arch"], options["omp"]) if options["omp"] else options["omp_at"]:
        omp = Omp(
            layer=layer,
            paths=options["paths"],
            weight=options["lambda_"],
            shared_statistics=recipe.as_published,
            fixed=options["omp_fixed"],
        )
        apart = recipe.all_paths or omp.fixed
        defences["omp"] = omp if apart else omp.with_close_start(options["arch"], recipe.lr, steps)
    return {name: defence.model_dump(mode="json") for name, defence in defences.items()}


def _normalised(inputs: Preprocessing, split: Split) -> Preprocessing:
    some = split[:: 1 + len(split) * math.prod(split.shape) // 2**24].images()
    std, mean = torch.std_mean(some, (0, 2, 3))
    return inputs.model_copy(
        update={
            "mean": tuple(round(value, 4) for value in mean.tolist()),
            "std": tuple(max(round(value, 4), 0.01) for value in std.tolist()),
        }
    )
