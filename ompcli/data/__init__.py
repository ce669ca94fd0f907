"""Resolves --data to labelled images, and checks that they fit a model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ompcli.core.errors import DataUnavailableError, InputError, did_you_mean
from ompcli.core.specs import ModelConfig, Preprocessing, TrainingFiles
from ompcli.data.arrays import ARRAY_SUFFIXES, Arrays
from ompcli.data.classes import (
    assumed_order,
    class_numbers,
    class_order,
    is_unnamed,
    label_places,
    labels_by_name,
    numbered_classes,
    some_classes,
    sorted_classes,
)
from ompcli.data.columns import check_spellings
from ompcli.data.folders import list_images
from ompcli.data.holdout import file_digests, training_rows, unseen_rows
from ompcli.data.layouts import find_images
from ompcli.data.listing import ImageFile, Listing
from ompcli.data.named import NAMED, named_files, read_named
from ompcli.data.photos import image_size, read_photos
from ompcli.data.resize import fit_arrays, fit_channels
from ompcli.data.split import Split, draw_across_classes
from ompcli.data.spool import CHUNK, Spool, collect
from ompcli.data.tables import TABLE_SUFFIXES, list_table


def is_named(data: str | Path) -> bool:
    return isinstance(data, str) and data in NAMED


def is_folder(data: str | Path) -> bool:
    """Whether the data is image files of any size: a folder's, a table's or Parquet's."""
    return not is_named(data) and not _is_arrays(_located(data))


def data_paths(data: str | Path, labels: str | Path | None = None) -> list[Path]:
    """Return the files or the folder that hold a data set."""
    if is_named(data):
        return named_files(str(data))
    path, table = Path(data).expanduser(), Path(labels).expanduser() if labels else None
    paths = [path, table] if table else [path]
    with suppress(InputError, OSError):  # Loading it names the fault.
        if path.suffix.lower() in TABLE_SUFFIXES:
            paths += [Path(str(file)) for file in list_table(path, None).files]
        elif path.is_dir() and (listing := find_images(path, "test", labels=table)).table:
            paths += [listing.table, *(Path(str(file)) for file in listing.files)]
    return paths


def check_pixel_max(data: str | Path, pixel_max: float | None) -> None:
    if pixel_max not in (None, 255) and is_named(data):
        raise InputError(f"{data} has 8-bit images, in which 255 is white: drop --pixel-max")


def natural_shape(
    data: str | Path, part: str, *, format_2: bool = False, labels: str | Path | None = None
) -> tuple[int, ...]:
    """Return the shape of the data's images, or of the first of its image files in colour."""
    if is_named(data):
        return NAMED[str(data)].shape
    if not is_folder(data):
        return tuple(Arrays(_located(data), part, _table(labels)).shape)
    listing = _listed(_located(data), part, format_2, _table(labels))
    files: Iterable[ImageFile] = listing.files
    if part == "train" and not listing.is_split:
        files = (file for file in files if training_rows(file_digests([file])))
    width, height = image_size(next(iter(files), listing.files[0]))
    return 3, height, width


def has_one_size(data: str | Path, part: str) -> bool:
    """Whether a spread of the data's image files have one size."""
    files = _listed(_located(data), part).files
    return len({image_size(file) for file in files[:: 1 + len(files) // 32]}) == 1


def _listed(
    path: Path,
    part: str,
    format_2: bool = False,
    labels: Path | None = None,
    classes: tuple[str, ...] = (),
) -> Listing:
    if format_2:
        return list_images(path, part, classes, format_2=True)
    return find_images(path, part, classes, labels)


def _table(labels: str | Path | None) -> Path | None:
    table = Path(labels).expanduser() if labels else None
    if table and not table.is_file():
        raise InputError(f"there is no file at '{table}': give --labels an .npy, .csv or .txt file")
    return table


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
    labels: Path | None
    unlabelled: bool
    whole: bool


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
    labels: str | Path | None = None,
    unlabelled: bool = False,
    whole: bool = False,
) -> Split:
    """Return the train or test part of a data set.

    Args:
        data: A named set, a folder, a table, a Parquet, .npy or .npz file, or an image.
        part: train or test.
        limit: Take the first so many images of a named set, or a draw across classes of another.
        seed: Fixes that draw.
        model: Labels follow its classes, and images its preprocessing.
        inputs: A preprocessing in place of the model's. A folder needs one of the two.
        trained_on: The files that are no test images in a folder without splits. By default, the
            model's. It is iterated over only for such a folder.
        format_2: Find a folder's splits and order its classes as runs of formats 1 and 2 did.
        labels: The labels of an .npy file, or a table of those of a folder.
        unlabelled: Take images that have no labels.
        whole: Hold nothing out of data that has no splits of its own.
    """
    if trained_on is None:
        trained_on = [model.training_files] if model else []
    inputs = inputs or (model.preprocessing if model else None)
    table = _table(labels)
    request = _Request(
        part, limit, seed, model, inputs, trained_on, format_2, table, unlabelled, whole
    )
    if is_named(data):
        if table:
            raise InputError(f"{data} has labels of its own: drop --labels")
        return _from_named(str(data), request)
    path = _located(data)
    return (_from_arrays if _is_arrays(path) else _from_files)(path, path.resolve().name, request)


def _from_named(name: str, request: _Request) -> Split:
    model = request.model
    _check_shape(name, NAMED[name].shape, model)  # Before a download that would be in vain.
    pixels, labels, classes = read_named(name, request.part)
    if model:
        if (order := class_order(model.classes, classes)) is None:
            raise _other_classes(name, classes, model)
        labels = torch.tensor(order)[labels]
        names = dict(zip(order, classes, strict=True))
        numbered = class_numbers(model.classes) is not None
        classes = tuple(names[place] for place in sorted(names)) if numbered else model.classes
    index = torch.arange(len(labels))[: request.limit]
    chunks = pixels[: request.limit].split(CHUNK // pixels[0].numel())
    fitted = _fitted(chunks, len(index), request)
    return Split(name, request.part, classes, fitted, labels[index], index)


def _from_arrays(path: Path, name: str, request: _Request) -> Split:
    file, model, inputs = Arrays(path, request.part, request.labels), request.model, request.inputs
    _check_shape(name, tuple(file.shape), model)
    if file.labels is None:
        listing = Listing([], file.names, table=request.labels)
        labels, classes = _by_name(listing, file.count, path, request)
    elif model is None:
        labels, classes = file.labels, numbered_classes(file.numbers[-1] + 1)
    elif places := label_places(file.numbers, model.classes):
        labels, classes = torch.tensor([places[n] for n in file.labels.tolist()]), model.classes
    else:
        raise InputError(
            f"{name} has labels from {file.numbers[0]} to {file.numbers[-1]} and the model has "
            f"{some_classes(model.classes)}: number them as the model does, or {_own_data(model)}"
        )
    white = file.white(inputs.pixel_max if inputs else None)
    if inputs and inputs.rounds_to_8_bits and file.dtype.kind != "f" and white == 1:
        white = 255
    digests = list(file.digests()) if request.part == "train" and not file.is_split else []
    rows, left_out = _rows(path, digests or file.digests(), file.count, file.is_split, request)
    index = torch.tensor(rows)[draw_across_classes(labels[rows], request.limit, request.seed)]
    return Split(
        name,
        request.part,
        classes,
        _fitted(_taken(file.chunks(white), index), len(index), request),
        labels[index],
        index,
        left_out,
        white=white,
        is_labelled=file.labels is not None or file.names is not None,
        row_digests=digests,
    )


def _from_files(path: Path, name: str, request: _Request) -> Split:
    part, known = request.part, request.model.classes if request.model else ()
    assert request.inputs is not None
    listing = _listed(path, part, request.format_2, request.labels, known)
    count = len(listing.files)
    labels, classes = _by_name(listing, count, path, request)
    rows, seen = _rows(path, file_digests(listing.files), count, listing.is_split, request)
    labels, files = labels[rows], [listing.files[row] for row in rows]
    index = draw_across_classes(labels, request.limit, request.seed)
    taken = [files[row] for row in index.tolist()]
    pixels, white = read_photos(taken, listing.files, request.inputs, name)
    return Split(
        name,
        part,
        classes,
        pixels,
        labels[index],
        index,
        seen | listing.left_out,
        files,
        white,
        is_labelled=listing.names is not None,
        table=None if listing.table in (path, request.labels) else listing.table,
        spellings=[listing.spellings[row] for row in rows] if listing.spellings else (),
    )


def _by_name(
    listing: Listing, count: int, path: Path, request: _Request
) -> tuple[Tensor, tuple[str, ...]]:
    """Return the labels of the classes that are named for `count` images, and all the classes."""
    names, model, data = listing.names, request.model, (listing.table or path).resolve().name
    if names is None:
        if not (request.unlabelled and model):
            raise InputError(
                f"{path} has no labels: put a folder per class under train/ and test/, give a "
                "table of paths and labels as --data, or add --labels FILE"
            )
        return torch.zeros(count, dtype=torch.int64), model.classes
    if model is None:
        if listing.table:
            check_spellings(names, listing.table)
        by_text = tuple(sorted(set(names))) if request.format_2 else ()
        classes = by_text or listing.class_order or sorted_classes(names, data)
    elif order := assumed_order(model.classes, [*names, *listing.other_names], listing.class_order):
        shown = order if is_unnamed(model.classes) else model.classes
        return labels_by_name(names, order, data), shown
    else:
        classes = model.classes
    kind = "folder" if path.is_dir() and not listing.table else "label"
    return labels_by_name(names, classes, data, kind), classes


def _rows(
    path: Path, digests: Iterable[bytes], count: int, is_split: bool, request: _Request
) -> tuple[list[int], dict[str, int]]:
    """Return the images that belong to the part, and how many were left out, by reason."""
    if is_split or request.whole:
        return list(range(count)), {}
    if request.part == "test":
        return unseen_rows(path, digests, count, list(request.trained_on))
    if rows := training_rows(digests, list(request.trained_on)):
        return rows, {}
    raise InputError(f"{path} has too few images to hold some out: add more")


def _is_arrays(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES and not path.is_dir()


def _located(data: str | Path) -> Path:
    path = Path(data).expanduser()
    if not path.exists():
        raise DataUnavailableError(
            f"there is no data at '{data}': {did_you_mean(data, NAMED)}Give --data a folder, a "
            f"file or one of {', '.join(NAMED)}; --data sample needs no network"
        )
    return path


def _taken(chunks: Iterable[Tensor], index: Tensor) -> Iterator[Tensor]:
    start = 0
    for chunk in chunks:
        low, high = torch.searchsorted(index, torch.tensor([start, start + len(chunk)])).tolist()
        yield chunk[index[low:high] - start]
        start += len(chunk)


def _fitted(chunks: Iterable[Tensor], count: int, request: _Request) -> Tensor | Spool:
    if inputs := request.inputs:
        chunks = (fit_channels(chunk, inputs.channels) for chunk in chunks)
        chunks = fit_arrays(chunks, inputs) if inputs.resizes else chunks
    return collect(iter(chunks), count)


def _check_shape(name: str, shape: tuple[int, ...], model: ModelConfig | None) -> None:
    if model is None:
        return
    wanted = model.preprocessing.shape
    fits_channels = shape[0] == wanted[0] or {shape[0], wanted[0]} == {1, 3}
    if not (fits_channels and (shape[1:] == wanted[1:] or model.preprocessing.resizes)):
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
