"""Resolves --data to labelled images, and checks that they fit a model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.core.errors import DataUnavailableError, InputError, did_you_mean
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.arrays import Npz
from ompcli.data.classes import labels_by_name, numbered_classes, some_classes
from ompcli.data.folders import image_size, list_images, read_images
from ompcli.data.named import NAMED, read_named
from ompcli.data.split import Split, draw_across_classes
from ompcli.data.spool import CHUNK, collect


def is_named(data: str | Path) -> bool:
    return isinstance(data, str) and data in NAMED


def is_folder(data: str | Path) -> bool:
    return not is_named(data) and _located(data).is_dir()


def natural_shape(data: str | Path, part: str) -> tuple[int, ...]:
    """Return the shape of the data's images, or of a folder's first."""
    if is_named(data):
        return NAMED[str(data)].shape
    if is_folder(data):
        width, height = image_size(list_images(_located(data), part)[0][0][0])
        return 3, height, width
    return tuple(Npz(_located(data), part).shape)


def load_split(
    data: str | Path,
    part: str,
    *,
    limit: int | None = None,
    seed: int = 0,
    model: ModelConfig | None = None,
    inputs: Preprocessing | None = None,
) -> Split:
    """Return the train or test part of a data set, fitted to `model`, or else to `inputs`.

    With `model`, labels follow its classes. A folder needs one of the two.
    """
    inputs = model.preprocessing if model else inputs
    name = str(data) if is_named(data) else _located(data).resolve().name
    if is_folder(data):
        assert inputs is not None
        files, classes = list_images(_located(data), part)
        classes = model.classes if model else classes
        labels = labels_by_name([label for _, label in files], classes, name)
        index = draw_across_classes(labels, limit, seed)
        chunks = read_images([files[row][0] for row in index.tolist()], inputs)
        return Split(name, part, classes, collect(chunks), labels[index], index)
    if is_named(data):
        _check_shape(name, NAMED[name].shape, model)  # Before a download that would be in vain.
        pixels, labels, classes = read_named(name, part)
        index = torch.arange(len(labels))[:limit]
        chunks = iter(pixels[:limit].split(CHUNK // pixels[0].numel()))
    else:
        file = Npz(_located(data), part)
        _check_shape(name, tuple(file.shape), model)
        fits = model is not None and file.classes <= len(model.classes)
        classes = model.classes if model and fits else numbered_classes(file.classes)
        labels, index = file.labels, draw_across_classes(file.labels, limit, seed)
        chunks = _taken(file.chunks(), index)
    if model and model.classes not in (classes, numbered_classes(len(classes))):
        raise InputError(
            f"{name} has {some_classes(classes)} and the model has "
            f"{some_classes(model.classes)}: {_own_data(model)}"
        )
    if inputs and inputs.resizes:
        chunks = _resized(chunks, inputs)
    return Split(name, part, classes, collect(chunks), labels[index], index)


def _located(data: str | Path) -> Path:
    path = Path(data).expanduser()
    if not path.exists():
        raise DataUnavailableError(
            f"there is no data at '{data}': {did_you_mean(data, NAMED)}Give --data a folder, an "
            f".npz file or one of {', '.join(NAMED)}; --data sample needs no network"
        )
    return path


def _taken(chunks: Iterable[Tensor], index: Tensor) -> Iterator[Tensor]:
    start = 0
    for chunk in chunks:
        low, high = torch.searchsorted(index, torch.tensor([start, start + len(chunk)])).tolist()
        yield chunk[index[low:high] - start]
        start += len(chunk)


def _resized(chunks: Iterable[Tensor], inputs: Preprocessing) -> Iterator[Tensor]:
    """Scale arrays to cover the model's size, and keep their middle, as for a folder."""
    size = (inputs.height, inputs.width)
    for chunk in chunks:
        if chunk.shape[2:] == size:
            yield chunk
            continue
        scale = inputs.crop * min(chunk.shape[2] / size[0], chunk.shape[3] / size[1])
        for axis, side in enumerate(size, 2):
            kept = max(1, round(scale * side))
            chunk = chunk.narrow(axis, (chunk.shape[axis] - kept) // 2, kept)
        for piece in chunk.split(max(1, CHUNK // (chunk.shape[1] * size[0] * size[1]))):
            large = functional.interpolate(piece, size, mode=inputs.interpolation, antialias=True)
            yield large.clamp(0, 1) if large.is_floating_point() else large


def _check_shape(name: str, shape: tuple[int, ...], model: ModelConfig | None) -> None:
    if model is None:
        return
    wanted = model.preprocessing.shape
    if shape != wanted and not (model.preprocessing.resizes and shape[0] == wanted[0]):
        mine, theirs = ("x".join(map(str, s)) for s in (shape, wanted))
        raise InputError(
            f"{name} has {mine} images and the model takes {theirs}: {_own_data(model)}"
        )


def _own_data(model: ModelConfig) -> str:
    return f"use --data {model.data}" if model.data else "give --data that it was trained for"
