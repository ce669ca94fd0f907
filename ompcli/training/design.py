"""From the options and the data to the model that a run trains."""

from typing import Any

import torch

from ompcli.data import is_named
from ompcli.data.split import Split
from ompcli.defences.base import Defence
from ompcli.defences.omp import Omp, can_start_close, omp_layer
from ompcli.defences.wca import Wca
from ompcli.errors import InputError
from ompcli.options import TrainOptions
from ompcli.specs import SMALLEST_IMAGE, ModelConfig, Preprocessing
from ompcli.store.model import TorchModel
from ompcli.training.recipes import Recipe


def design(
    options: TrainOptions, recipe: Recipe, train: Split, init: TorchModel | None
) -> ModelConfig:
    if len(train.classes) < 2:
        raise InputError(f"{train.name} has one class: a classifier needs at least two")
    # Only the OMP authors left their input as it was.
    preprocessing = _preprocessing(train, not recipe.as_published or bool(options["wca"]))
    return ModelConfig(
        arch=options["arch"],
        classes=train.classes,
        preprocessing=_inherited(preprocessing, init) if init else preprocessing,
        defences=_defences(options, recipe, train),
        data=train.name if is_named(options["data"] or "") else None,
    )


def _defences(options: TrainOptions, recipe: Recipe, train: Split) -> dict[str, dict[str, Any]]:
    defences: dict[str, Defence] = {}
    classes, steps = len(train.classes), recipe.epochs * len(train) // recipe.batch_size
    if options["wca"]:
        defences["wca"] = Wca(
            noise=options["wca"],
            features=options["wca_features"] or (32 if classes <= 10 else 256),
            loss=options["wca_loss"],
            # The noise's own terms then curve by 4/3, which SGD follows at any usual rate.
            trace=None if recipe.as_published else 3.0 * classes,
        )
    if layer := omp_layer(options["arch"], options["omp"]) if options["omp"] else options["omp_at"]:
        defences["omp"] = Omp(
            layer=layer,
            paths=options["paths"],
            weight=options["lambda_"],
            shared_statistics=recipe.as_published,
            close_start=not recipe.all_paths
            and can_start_close(layer, options["lambda_"], recipe.lr, steps),
        )
    return {name: defence.model_dump() for name, defence in defences.items()}


def _inherited(own: Preprocessing, init: TorchModel) -> Preprocessing:
    """Return the normalisation that the inherited weights expect, at the new data's size."""
    theirs = init.config.preprocessing
    if theirs.channels != own.channels:
        raise InputError(
            f"--init {init.name} takes {theirs.channels}-channel images and the data has "
            f"{own.channels}: choose a model or --data that fits"
        )
    return own.model_copy(update={"mean": theirs.mean, "std": theirs.std})


def _preprocessing(split: Split, normalise: bool) -> Preprocessing:
    channels, height, width = split.shape
    if min(height, width) < SMALLEST_IMAGE:
        raise InputError(
            f"{split.name} has images of {height}x{width}: "
            f"resize them to {SMALLEST_IMAGE} pixels or more"
        )
    if not normalise:
        return Preprocessing(channels=channels, height=height, width=width)
    some = split[:: 1 + split.pixels.numel() // 2**24].images()
    std, mean = torch.std_mean(some, (0, 2, 3))
    return Preprocessing(
        channels=channels,
        height=height,
        width=width,
        mean=tuple(round(value, 4) for value in mean.tolist()),
        std=tuple(max(round(value, 4), 0.01) for value in std.tolist()),
    )
