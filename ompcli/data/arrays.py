"""Images and labels from arrays, as people hold them."""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from ompcli.core.errors import InputError, first_line
from ompcli.data.classes import class_numbers
from ompcli.data.depth import find_white, range_error, scaled
from ompcli.data.holdout import digest_of
from ompcli.data.listing import choose_split, split_kind
from ompcli.data.spool import CHUNK
from ompcli.data.tables import read_label_list

ARRAY_SUFFIXES = (".npz", ".npy")
_MOST_CLASSES = 100_000
_MOST_IMAGES = 2**24
_MOST_AT_ONCE = 2**28
"""Bytes, of one image or of labels that cannot be read in pieces."""
_LONGEST_HEADER = 2**14
_SPLIT = "train|test|val|valid|validation"
_KEY = re.compile(
    rf"(?P<before>{_SPLIT})?[_ -]?"
    r"(?:(?P<x>x|x_adv|images?|imgs?|data|arr_0)|y|labels?|targets?|arr_1)"
    rf"[_ -]?(?P<after>{_SPLIT})?",
    re.IGNORECASE,
)
"""The names of images and of labels in an .npz file, such as X_test and train_labels."""
_NONE = torch.zeros(0, dtype=torch.int64)


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype
    start: int
    """Where the values begin."""


@dataclass(frozen=True)
class _Array:
    """An .npy file, or with a `key` one inside an .npz file. It is read a chunk at a time."""

    path: Path
    key: str | None

    def __str__(self) -> str:
        return f"{self.key} in {self.path}" if self.key else str(self.path)

    def header(self) -> _Header:
        with self._opened() as stream:
            start = io.BytesIO(stream.read(_LONGEST_HEADER))
            short = npy.read_magic(start) == (1, 0)
            fields = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(start)
            return _Header(*fields, start.tell())

    def read(self, size: int | None = None) -> Iterator[np.ndarray]:
        header = self.header()
        (total, *shape), dtype = header.shape, header.dtype
        values = math.prod(shape)
        # An array stored column by column has no row in one piece.
        step = max(1, total if header.by_column else (size or CHUNK) // max(1, values))
        with self._opened() as stream:
            stream.read(header.start)
            for start in range(0, total, step):
                count = min(step, total - start)
                flat = np.frombuffer(bytearray(stream.read(count * values * dtype.itemsize)), dtype)
                yield flat.reshape(count, *shape, order="F" if header.by_column else "C")

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _reading(self.path), ExitStack() as held:
            if self.key is None:
                yield held.enter_context(self.path.open("rb"))
            else:
                archive = held.enter_context(zipfile.ZipFile(self.path))
                yield held.enter_context(archive.open(f"{self.key}.npy"))


class Arrays:
    """One part of an .npz file, or an .npy file. Headers are checked before anything is read."""

    def __init__(self, path: Path, part: str, labels: Path | None = None) -> None:
        arrays = _arrays_in(path)
        kind, self.is_split = choose_split({kind for kind, _ in arrays}, part)
        # An array that belongs to no images may be the labels, under a name that is not known.
        is_sure = labels or (kind, "y") in arrays or all((k, "x") in arrays for k, _ in arrays)
        if (kind, "x") not in arrays or not is_sure:
            held = ", ".join(array.key or "" for array in arrays.values()) or "nothing"
            raise InputError(f"{path} needs the arrays x_{part} and y_{part}, and holds {held}")
        self._images = arrays[kind, "x"]
        self._name, header = str(self._images), self._images.header()
        _check_kind(header.dtype, self._name)
        self.dtype = header.dtype
        with _reading(path):
            shape = _channels_first(np.broadcast_to(0, header.shape), self._name).shape
        self.count, *self.shape = shape
        if math.prod(self.shape) * header.dtype.itemsize > _MOST_AT_ONCE:
            raise InputError(f"{self._name} has images of over 256 MB each: shrink them")
        self.names: list[str] | None = None
        """Each image's class, where --labels has names."""
        given = {k: array for (k, role), array in arrays.items() if role == "y" and (k or not kind)}
        if labels and given:
            raise InputError(f"{path} has labels of its own: drop --labels")
        if labels and labels.suffix.lower() == ".npy":
            array = _Array(labels, None)
            given = {} if array.header().dtype.kind in "US" else {kind: array}
        for each, array in given.items():
            _check_labels(array, arrays.get((each, "x")), each)
        found = {each: _read_labels(array) for each, array in given.items()}
        if labels and not given:
            found = self._listed(labels, kind)
        self.labels = found.get(kind)
        self.numbers: list[int] = torch.cat([_NONE, *found.values()]).unique().tolist()
        """The labels that occur in the whole file, in order."""

    def _listed(self, file: Path, kind: str | None) -> dict[str | None, Tensor]:
        if file.suffix.lower() == ".npy":
            with _reading(file):
                names = np.load(file, mmap_mode="r").astype(str).ravel().tolist()
        else:
            names = read_label_list(file, self.count)
        if len(names) != self.count:
            raise InputError(
                f"{self._name} has {self.count} images and {file} {len(names)} labels: give one "
                "per image"
            )
        if numbers := class_numbers(names):
            return {kind: to_labels(np.array(numbers), str(file))}
        self.names = names
        return {}

    def digests(self) -> Iterator[bytes]:
        return (digest_of(image.tobytes()) for array in self._images.read() for image in array)

    def white(self, pixel_max: float | None) -> float:
        # Of 8-bit data, the first few images nearly always settle it.
        size = CHUNK // 64 if self.dtype.itemsize == 1 else CHUNK
        return find_white(self._images.read(size), self._name, pixel_max)

    def chunks(self, white: float) -> Iterator[Tensor]:
        for array in self._images.read():
            if (pixels := scaled(_channels_first(array, self._name), white)) is None:
                # The message has the whole file's range, and not one chunk's.
                ends = np.array([[a.min(), a.max()] for a in self._images.read()])
                raise range_error(self._name, array.dtype, ends.min(), ends.max(), white)
            yield pixels


def _arrays_in(path: Path) -> dict[tuple[str | None, str], _Array]:
    """Return a file's arrays by their split, and by "x" for images, "y" for labels, or ""."""
    if path.suffix.lower() == ".npy":
        return {(None, "x"): _Array(path, None)}
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file: write one with numpy.savez")
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    arrays: dict[tuple[str | None, str], _Array] = {}
    for key in keys:
        place: tuple[str | None, str] = (key, "")
        if found := _KEY.fullmatch(key):
            split = found["before"] or found["after"] or ("test" if "x_adv" in keys else "")
            place = (split_kind(split), "x" if found["x"] else "y")
        if place in arrays:
            raise InputError(f"{path} holds both {arrays[place].key} and {key}: keep one of them")
        arrays[place] = _Array(path, key)
    return arrays


def _check_labels(labels: _Array, images: _Array | None, kind: str | None) -> None:
    header = labels.header()
    shape = header.shape
    if header.dtype.kind not in "uifb" or len(shape) not in (1, 2):
        raise _bad_labels(str(labels))
    if images and (count := images.header().shape[:1]) and count[0] != shape[0]:
        which = f"{kind} images" if kind else "images"
        raise InputError(
            f"{images.path} has {count[0]} {which} and {shape[0]} labels: give one per image"
        )
    whole = header.by_column and math.prod(shape) * header.dtype.itemsize > _MOST_AT_ONCE
    if shape[0] > _MOST_IMAGES or math.prod(shape[1:]) > _MOST_CLASSES or whole:
        raise InputError(
            f"{labels} has shape {shape}, which is too large: give a class number for each of "
            f"at most {_MOST_IMAGES:,} images"
        )


def _read_labels(labels: _Array) -> Tensor:
    return torch.cat([_NONE, *(to_labels(array, str(labels)) for array in labels.read())])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} ({first_line(error)}): save it again") from None


def to_pixels(array: np.ndarray, name: str, pixel_max: float | None = None) -> Tensor:
    """Return [N, C, H, W] pixels from channels first, last or absent."""
    _check_kind(array.dtype, name)
    array = _channels_first(array, name)
    pixels = scaled(array, find_white([array], name, pixel_max))
    assert pixels is not None
    return pixels


def to_labels(array: np.ndarray, name: str) -> Tensor:
    """Return class numbers from labels shaped (N,), (N, 1) or one-hot."""
    if array.dtype.kind in "uifb":
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
            array = array.argmax(1)
        if array.ndim == 1 and ((array >= 0) & (array < _MOST_CLASSES) & (array % 1 == 0)).all():
            return torch.from_numpy(array.astype(np.int64))
    raise _bad_labels(name)


def _bad_labels(name: str) -> InputError:
    return InputError(f"{name} must hold whole class numbers from 0, or one-hot rows")


def _check_kind(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "uif":
        raise InputError(f"{name} holds {dtype}: give uint8, or floats in 0 to 1")


def _channels_first(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim not in (3, 4) or array.size == 0:
        raise InputError(
            f"{name} has shape {array.shape}: give N x H x W images, with channels or not"
        )
    if array.ndim == 3:
        return array[:, None]
    return array.transpose(0, 3, 1, 2) if array.shape[3] < array.shape[1] else array
