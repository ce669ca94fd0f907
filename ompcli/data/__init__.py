"""Resolves --data to labelled images, and checks that they fit a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ompcli.core.errors import DataUnavailableError, InputError, did_you_mean
from ompcli.core.specs import ModelConfig, Preprocessing, TrainingFiles
from ompcli.data.arrays import Npz
from ompcli.data.classes import (
    class_numbers,
    class_order,
    label_places,
    labels_by_name,
    numbered_classes,
    some_classes,
    sorted_classes,
)
from ompcli.data.folders import list_images
from ompcli.data.holdout import training_rows, unseen_rows
from ompcli.data.named import NAMED, named_files, read_named
from ompcli.data.photos import image_size, read_photos
from ompcli.data.resize import fit_arrays
from ompcli.data.split import Split, draw_across_classes
from ompcli.data.spool import CHUNK, Spool, collect


def is_named(data: str | Path) -> bool:
    return isinstance(data, str) and data in NAMED


def is_folder(data: str | Path) -> bool:
    return not is_named(data) and _located(data).is_dir()


def data_paths(data: str | Path) -> list[Path]:
    """Return the files or the folder that hold a data set."""
    return named_files(str(data)) if is_named(data) else [Path(data).expanduser()]


def check_pixel_max(data: str | Path, pixel_max: float | None) -> None:
    if pixel_max not in (None, 255) and is_named(data):
        raise InputError(f"{data} has 8-bit images, in which 255 is white: drop --pixel-max")


def natural_shape(data: str | Path, part: str, *, format_2: bool = False) -> tuple[int, ...]:
    """Return the shape of the data's images, or of a folder's first."""
    if is_named(data):
        return NAMED[str(data)].shape
    if not is_folder(data):
        return tuple(Npz(_located(data), part).shape)
    listing = list_images(_located(data), part, format_2=format_2)
    files: Iterable[Path] = listing.files
    if part == "train" and not listing.is_split:
        files = (file for file in files if training_rows([file]))
    width, height = image_size(next(iter(files), listing.files[0]))
    return 3, height, width


def has_one_size(data: str | Path, part: str) -> bool:
    """Whether a spread of a folder's images have one size."""
    files = list_images(_located(data), part).files
    return len({image_size(file) for file in files[:: 1 + len(files) // 32]}) == 1


@dataclass(frozen=True)
class _Request:
    """What `load_split` asks of the reader of any format."""

    part: str
    limit: int | None
    seed: int
    model: ModelConfig | None
    inputs: Preprocessing | None
    trained_on: Iterable[TrainingFiles]
    format_2: bool


def load_split(
    data: str | Path,
    part: str,
    *,
    limit: int | None = None,
    seed: int = 0,
    model: ModelConfig | None = None,
    inputs: Preprocessing | None = None,
    trained_on: Iterable[TrainingFiles] | None = None,
    format_2: bool = False,
) -> Split:
    """Return the train or test part of a data set.

    Args:
        data: A named set, a folder or an .npz file.
        part: train or test.
        limit: Take the first so many images of a named set, or a draw across classes of another.
        seed: Fixes that draw.
        model: Labels follow its classes, and images its preprocessing.
        inputs: A preprocessing in place of the model's. A folder needs one of the two.
        trained_on: The files that are no test images in a folder without splits. By default, the
            model's. It is iterated over only for such a folder.
        format_2: Find a folder's splits and order its classes as runs of formats 1 and 2 did.
    """
    if trained_on is None:
        trained_on = [model.training_files] if model else []
    inputs = inputs or (model.preprocessing if model else None)
    request = _Request(part, limit, seed, model, inputs, trained_on, format_2)
    if is_named(data):
        return _from_named(str(data), request)
    path = _located(data)
    return (_from_folder if path.is_dir() else _from_npz)(path, path.resolve().name, request)


def _from_named(name: str, request: _Request) -> Split:
    model = request.model
    _check_shape(name, NAMED[name].shape, model)  # Before a download that would be in vain.
    pixels, labels, classes = read_named(name, request.part)
    if model:
        if (order := class_order(model.classes, classes)) is None:
            raise _other_classes(name, classes, model)
        labels = torch.tensor(order)[labels]
        names = dict(zip(order, classes, strict=True))
        is_unnamed = class_numbers(model.classes) is not None
        classes = tuple(names[place] for place in sorted(names)) if is_unnamed else model.classes
    index = torch.arange(len(labels))[: request.limit]
    chunks = pixels[: request.limit].split(CHUNK // pixels[0].numel())
    return Split(name, request.part, classes, _fitted(chunks, request), labels[index], index)


def _from_npz(path: Path, name: str, request: _Request) -> Split:
    file, model, inputs = Npz(path, request.part), request.model, request.inputs
    _check_shape(name, tuple(file.shape), model)
    labels, classes = file.labels, numbered_classes(file.numbers[-1] + 1)
    if model:
        if (places := label_places(file.numbers, model.classes)) is None:
            raise InputError(
                f"{name} has labels from {file.numbers[0]} to {file.numbers[-1]} and the model has "
                f"{some_classes(model.classes)}: number them as the model does, or "
                f"{_own_data(model)}"
            )
        labels, classes = torch.tensor([places[n] for n in labels.tolist()]), model.classes
    white = file.white(inputs.pixel_max if inputs else None)
    if inputs and inputs.rounds_to_8_bits and file.dtype.kind != "f" and white == 1:
        white = 255
    index = draw_across_classes(labels, request.limit, request.seed)
    pixels = _fitted(_taken(file.chunks(white), index), request)
    return Split(name, request.part, classes, pixels, labels[index], index, white=white)


def _from_folder(root: Path, name: str, request: _Request) -> Split:
    part, model = request.part, request.model
    assert request.inputs is not None
    listing = list_images(root, part, model.classes if model else (), format_2=request.format_2)
    if model:
        classes = model.classes
    elif request.format_2:
        classes = tuple(sorted(set(listing.names)))
    else:
        classes = sorted_classes(listing.names, name)
    labels, left_out = labels_by_name(listing.names, classes, name), listing.left_out
    rows = list(range(len(labels)))
    if not listing.is_split and part == "test":
        rows, seen = unseen_rows(root, listing.files, list(request.trained_on))
        left_out = seen | left_out
    elif not listing.is_split:
        rows = training_rows(listing.files, list(request.trained_on))
        if not rows:
            raise InputError(f"{root} has too few images to hold some out: add more")
    labels, files = labels[rows], [listing.files[row] for row in rows]
    index = draw_across_classes(labels, request.limit, request.seed)
    taken = [files[row] for row in index.tolist()]
    pixels, white = read_photos(taken, listing.files, request.inputs, name)
    return Split(name, part, classes, pixels, labels[index], index, left_out, files, white)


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


def _fitted(chunks: Iterable[Tensor], request: _Request) -> Tensor | Spool:
    inputs = request.inputs
    return collect(fit_arrays(chunks, inputs) if inputs and inputs.resizes else iter(chunks))


def _check_shape(name: str, shape: tuple[int, ...], model: ModelConfig | None) -> None:
    if model is None:
        return
    wanted = model.preprocessing.shape
    if shape != wanted and not (model.preprocessing.resizes and shape[0] == wanted[0]):
        mine, theirs = ("x".join(map(str, s)) for s in (shape, wanted))
        raise InputError(
            f"{name} has {mine} images and the model takes {theirs}: {_own_data(model)}"
        )


def _other_classes(name: str, classes: tuple[str, ...], model: ModelConfig) -> InputError:
    return InputError(
        f"{name} has {some_classes(classes)} and the model has "
        f"{some_classes(model.classes)}: {_own_data(model)}"
    )


def _own_data(model: ModelConfig) -> str:
    return f"use --data {model.data}" if model.data else "give --data that it was trained for"
