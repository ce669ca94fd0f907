"""Images and labels from arrays, as people hold them."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from ompcli.core.errors import InputError, first_line
from ompcli.data.spool import CHUNK

_ROUNDING = 1e-4


class Npz:
    """One part of an .npz file. Its images are read a chunk at a time."""

    def __init__(self, path: Path, part: str) -> None:
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .npz file: write one with numpy.savez")
        self._path, self._key = path, f"x_{part}"
        self._name = f"{self._key} in {path}"
        with self._reading(), np.load(path) as file:
            if not {self._key, f"y_{part}"} <= set(file.files):
                held = ", ".join(file.files) or "nothing"
                raise InputError(f"{path} needs the arrays x_{part} and y_{part}, and holds {held}")
            keys = {"y_train", "y_test"} & set(file.files)
            labels = {key: to_labels(file[key], f"{key} in {path}") for key in keys}
        with self._images() as (_, shape, _, _):
            count, *self.shape = _channels_first(np.broadcast_to(0, shape), self._name).shape
        self.labels = labels[f"y_{part}"]
        if count != len(self.labels):
            raise InputError(
                f"{path} has {count} {part} images and {len(self.labels)} labels: "
                "give one per image"
            )
        self.classes = max(int(values.max()) for values in labels.values() if len(values)) + 1
        """The number of classes in the whole file."""

    def chunks(self) -> Iterator[Tensor]:
        for array in self._arrays():
            try:
                yield to_pixels(array, self._name)
            except InputError:
                # Again, so that the message has the whole file's range and not one chunk's.
                to_pixels(np.array([[[a.min(), a.max()] for a in self._arrays()]]), self._name)
                raise

    def _arrays(self) -> Iterator[np.ndarray]:
        with self._images() as (stream, shape, by_column, dtype):
            values = math.prod(shape[1:])
            # An array stored column by column has no image in one piece.
            step = shape[0] if by_column else max(1, CHUNK // values)
            for start in range(0, shape[0], step):
                count = min(step, shape[0] - start)
                flat = np.frombuffer(bytearray(stream.read(count * values * dtype.itemsize)), dtype)
                yield flat.reshape(count, *shape[1:], order="F" if by_column else "C")

    @contextmanager
    def _images(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        with (
            self._reading(),
            zipfile.ZipFile(self._path) as archive,
            archive.open(f"{self._key}.npy") as stream,
        ):
            short = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
            _check_kind(header[2], self._name)
            yield stream, *header

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            reason = first_line(error)
            raise InputError(f"cannot read {self._path} ({reason}): save it again") from None


def to_pixels(array: np.ndarray, name: str) -> Tensor:
    """Return [N, C, H, W] pixels from channels first, last or absent."""
    _check_kind(array.dtype, name)
    array = _channels_first(array, name)
    low, high = array.min(), array.max()
    if array.dtype.kind == "f" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return torch.from_numpy(np.ascontiguousarray(array, np.float32)).clamp(0, 1)
    if array.dtype.kind != "f" and low >= 0 and high <= 255:
        return torch.from_numpy(np.ascontiguousarray(array, np.uint8))
    raise InputError(
        f"{name} holds {array.dtype} from {low:g} to {high:g}: give uint8, or floats in 0 to 1 "
        "before any normalisation, since radii are in those units"
    )


def to_labels(array: np.ndarray, name: str) -> Tensor:
    """Return class numbers from labels shaped (N,), (N, 1) or one-hot."""
    if array.dtype.kind in "uifb":
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
            array = array.argmax(1)
        if array.ndim == 1 and ((array >= 0) & (array < 100_000) & (array % 1 == 0)).all():
            return torch.from_numpy(array.astype(np.int64))
    raise InputError(f"{name} must hold whole class numbers from 0, or one-hot rows")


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
