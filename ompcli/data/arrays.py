"""Images and labels from arrays, as people hold them."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from ompcli.core.errors import InputError, first_line
from ompcli.data.depth import find_white, range_error, scaled
from ompcli.data.spool import CHUNK

_MOST_CLASSES = 100_000
_MOST_IMAGES = 2**24
_MOST_AT_ONCE = 2**28
"""Bytes, of one image or of labels that cannot be read in pieces."""
_LONGEST_HEADER = 2**14


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype
    start: int
    """Where the values begin."""


class Npz:
    """One part of an .npz file. Headers are checked first, and arrays read a chunk at a time."""

    def __init__(self, path: Path, part: str) -> None:
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .npz file: write one with numpy.savez")
        self._path, self._key = path, f"x_{part}"
        self._name = f"{self._key} in {path}"
        with self._archive() as archive:
            self._keys = [name.removesuffix(".npy") for name in archive.namelist()]
        if not {self._key, f"y_{part}"} <= set(self._keys):
            held = ", ".join(self._keys) or "nothing"
            raise InputError(f"{path} needs the arrays x_{part} and y_{part}, and holds {held}")
        header = self._header(self._key)
        _check_kind(header.dtype, self._name)
        self.dtype = header.dtype
        with self._reading():
            _, *self.shape = _channels_first(np.broadcast_to(0, header.shape), self._name).shape
        if math.prod(self.shape) * header.dtype.itemsize > _MOST_AT_ONCE:
            raise InputError(f"{self._name} has images of over 256 MB each: shrink them")
        parts = [each for each in ("train", "test") if f"y_{each}" in self._keys]
        for each in parts:
            self._check_labels(each)
        labels = {each: self._labels(f"y_{each}") for each in parts}
        self.labels = labels[part]
        self.numbers: list[int] = torch.cat(list(labels.values())).unique().tolist()
        """The labels that occur in the whole file, in order."""

    def white(self, pixel_max: float | None) -> float:
        # Of 8-bit data, the first few images nearly always settle it.
        size = CHUNK // 64 if self.dtype.itemsize == 1 else CHUNK
        return find_white(self._arrays(self._key, size), self._name, pixel_max)

    def chunks(self, white: float) -> Iterator[Tensor]:
        for array in self._arrays(self._key):
            if (pixels := scaled(_channels_first(array, self._name), white)) is None:
                # The message has the whole file's range, and not one chunk's.
                ends = np.array([[a.min(), a.max()] for a in self._arrays(self._key)])
                raise range_error(self._name, array.dtype, ends.min(), ends.max(), white)
            yield pixels

    def _check_labels(self, part: str) -> None:
        header, name = self._header(f"y_{part}"), f"y_{part} in {self._path}"
        shape = header.shape
        if header.dtype.kind not in "uifb" or len(shape) not in (1, 2):
            raise _bad_labels(name)
        images = self._header(f"x_{part}").shape[:1] if f"x_{part}" in self._keys else ()
        if images and images[0] != shape[0]:
            raise InputError(
                f"{self._path} has {images[0]} {part} images and {shape[0]} labels: "
                "give one per image"
            )
        whole = header.by_column and math.prod(shape) * header.dtype.itemsize > _MOST_AT_ONCE
        if shape[0] > _MOST_IMAGES or math.prod(shape[1:]) > _MOST_CLASSES or whole:
            raise InputError(
                f"{name} has shape {shape}, which is too large: give a class number for each of "
                f"at most {_MOST_IMAGES:,} images"
            )

    def _labels(self, key: str) -> Tensor:
        chunks = [to_labels(array, f"{key} in {self._path}") for array in self._arrays(key)]
        return torch.cat(chunks) if chunks else torch.zeros(0, dtype=torch.int64)

    def _header(self, key: str) -> _Header:
        with self._archive() as archive, archive.open(f"{key}.npy") as stream:
            start = io.BytesIO(stream.read(_LONGEST_HEADER))
            short = npy.read_magic(start) == (1, 0)
            fields = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(start)
            return _Header(*fields, start.tell())

    def _arrays(self, key: str, size: int | None = None) -> Iterator[np.ndarray]:
        header = self._header(key)
        (total, *shape), dtype = header.shape, header.dtype
        values = math.prod(shape)
        # An array stored column by column has no row in one piece.
        step = max(1, total if header.by_column else (size or CHUNK) // max(1, values))
        with self._archive() as archive, archive.open(f"{key}.npy") as stream:
            stream.read(header.start)
            for start in range(0, total, step):
                count = min(step, total - start)
                flat = np.frombuffer(bytearray(stream.read(count * values * dtype.itemsize)), dtype)
                yield flat.reshape(count, *shape, order="F" if header.by_column else "C")

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        with self._reading(), zipfile.ZipFile(self._path) as archive:
            yield archive

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            reason = first_line(error)
            raise InputError(f"cannot read {self._path} ({reason}): save it again") from None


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
