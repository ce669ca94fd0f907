"""Images and labels from arrays, as people hold them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ompcli.errors import InputError, first_line

_ROUNDING = 1e-4


def read_npz(path: Path, part: str) -> tuple[Tensor, Tensor, int]:
    """Return one part's pixels and labels, and the number of classes in the whole file."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file: write one with numpy.savez")
    try:
        with np.load(path) as file:
            keys = file.files
            wanted = {f"x_{part}", "y_train", "y_test"}
            arrays = {key: file[key] for key in keys if key in wanted}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} ({first_line(error)}): save it again") from None
    if not {f"x_{part}", f"y_{part}"} <= arrays.keys():
        held = ", ".join(keys) or "nothing"
        raise InputError(f"{path} needs the arrays x_{part} and y_{part}, and holds {held}")
    pixels = to_pixels(arrays.pop(f"x_{part}"), f"x_{part} in {path}")
    labels = {key: to_labels(array, f"{key} in {path}") for key, array in arrays.items()}
    own = labels[f"y_{part}"]
    if len(pixels) != len(own):
        raise InputError(
            f"{path} has {len(pixels)} {part} images and {len(own)} labels: give one per image"
        )
    return pixels, own, max(int(values.max()) for values in labels.values() if len(values)) + 1


def to_pixels(array: np.ndarray, name: str) -> Tensor:
    """Return [N, C, H, W] pixels from channels first, last or absent."""
    if array.ndim not in (3, 4) or array.size == 0:
        raise InputError(
            f"{name} has shape {array.shape}: give N x H x W images, with channels or not"
        )
    if array.ndim == 3:
        array = array[:, None]
    elif array.shape[3] < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    if array.dtype.kind not in "uif":
        raise InputError(f"{name} holds {array.dtype}: give uint8, or floats in 0 to 1")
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
