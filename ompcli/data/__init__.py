"""Resolves --data to labelled images, and checks that they fit a model."""

from pathlib import Path

import torch

from ompcli.data.arrays import read_npz
from ompcli.data.folders import list_images, natural_shape, read_images
from ompcli.data.named import NAMED, read_named
from ompcli.data.split import Split, draw_across_classes, numbered_classes
from ompcli.errors import DataUnavailableError, InputError, did_you_mean
from ompcli.specs import ModelConfig


def is_named(data: str | Path) -> bool:
    return isinstance(data, str) and data in NAMED


def load_split(
    data: str | Path,
    part: str,
    *,
    limit: int | None = None,
    seed: int = 0,
    model: ModelConfig | None = None,
    image_size: int | None = None,
) -> Split:
    """Return the train or test part of a data set. With `model`, labels follow its classes."""
    path = Path(data).expanduser()
    name = str(data) if is_named(data) else path.resolve().name
    if not is_named(data) and path.is_dir():
        files, classes = list_images(path, part)
        classes = model.classes if model else classes
        labels = _labels_by_name([label for _, label in files], classes, name)
        index = draw_across_classes(labels, limit, seed)
        shape = model.preprocessing.shape if model else natural_shape(files[0][0], image_size)
        pixels = read_images([files[row][0] for row in index.tolist()], shape)
        return Split(name, part, classes, pixels, labels[index], index)
    if is_named(data):
        _check_shape(name, NAMED[name].shape, model)  # Before a download that would be in vain.
        pixels, labels, classes = read_named(name, part)
        index = torch.arange(len(labels))[:limit]
    elif path.is_file():
        pixels, labels, count = read_npz(path, part)
        _check_shape(name, pixels.shape[1:], model)
        classes = (
            model.classes if model and count <= len(model.classes) else numbered_classes(count)
        )
        index = draw_across_classes(labels, limit, seed)
    else:
        hint = did_you_mean(data, NAMED)
        raise DataUnavailableError(
            f"there is no data at '{data}': {hint}Give --data a folder, an .npz file or one of "
            f"{', '.join(NAMED)}; --data sample needs no network"
        )
    if model and model.classes not in (classes, numbered_classes(len(classes))):
        raise InputError(
            f"{name} has {_some(classes)} and the model has {_some(model.classes)}: "
            f"{_own_data(model)}"
        )
    if image_size and pixels.shape[2:] != (image_size, image_size):
        raise InputError(f"--image-size resizes a folder's images, and {name} is none: drop it")
    return Split(name, part, classes, pixels[index], labels[index], index)


def _check_shape(name: str, shape: tuple[int, ...], model: ModelConfig | None) -> None:
    if model and tuple(shape) != model.preprocessing.shape:
        found, wanted = ("x".join(map(str, s)) for s in (shape, model.preprocessing.shape))
        raise InputError(
            f"{name} has {found} images and the model takes {wanted}: {_own_data(model)}"
        )


def _labels_by_name(names: list[str], classes: tuple[str, ...], data: str) -> torch.Tensor:
    numbers = {name.casefold(): label for label, name in enumerate(classes)}
    numbers |= {name: label for label, name in enumerate(classes)}
    labels = [numbers.get(name, numbers.get(name.casefold())) for name in names]
    if None in labels:
        raise InputError(
            f"{data} has a folder '{names[labels.index(None)]}' that is none of the model's "
            f"{_some(classes)}: rename or remove it"
        )
    return torch.tensor(labels)


def _some(classes: tuple[str, ...]) -> str:
    return f"{len(classes)} classes ({', '.join(classes[:3])}{', ...' * (len(classes) > 3)})"


def _own_data(model: ModelConfig) -> str:
    return f"use --data {model.data}" if model.data else "give --data that it was trained for"
