"""Which stored value is white, in arrays and in image files alike."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ompcli.core.errors import InputError

_ROUNDING = 1e-4
_16_BITS = 2**16 - 1


def find_white(
    arrays: Iterable[np.ndarray], name: str, pixel_max: float | None, *, cast: bool = True
) -> float:
    """Return the value of white, from as few of the arrays as settle it.

    With `cast`, a wide integer type that holds nothing above 255 is taken for 8-bit data.
    """
    low, high, dtype = np.inf, -np.inf, np.dtype(np.uint8)
    for array in arrays:
        low, high, dtype = np.minimum(low, array.min()), np.maximum(high, array.max()), array.dtype
        white = _white(dtype, float(high), pixel_max, cast)
        if white and (high > 1 + _ROUNDING or (dtype.kind == "f" and not pixel_max)):
            break
    white = _white(dtype, float(high), pixel_max, cast)
    if white is None or not _fits(low, high, white):
        raise range_error(name, dtype, low, high, pixel_max)
    return white


def scaled(array: np.ndarray, white: float) -> Tensor | None:
    """Return uint8, or float32 in 0 to 1 where 8 bits would lose levels. None: out of range."""
    fills_type = array.dtype == np.uint8 and white == 255
    if not fills_type and not _fits(array.min(), array.max(), white):
        return None
    if white == 255 and array.dtype.kind != "f":
        return torch.from_numpy(np.ascontiguousarray(array, np.uint8))
    pixels = torch.from_numpy(np.ascontiguousarray(array, np.float32))
    return (pixels if white == 1 else pixels / white).clamp(0, 1)


def range_error(
    name: str, dtype: np.dtype, low: float, high: float, pixel_max: float | None
) -> InputError:
    kind = "16-bit values" if dtype.kind in "ui" and dtype.itemsize == 2 else dtype.name
    held = f"{name} holds {kind} from {low:g} to {high:g}"
    if not (low >= -_ROUNDING and high < np.inf):
        return InputError(
            f"{held}: give uint8, or floats in 0 to 1 before any normalisation, since radii are "
            "in those units"
        )
    likely = 2 ** max(8, int(high).bit_length()) - 1
    cause = f"above a white of {pixel_max:g}" if pixel_max else "and does not say which is white"
    return InputError(
        f"{held}, {cause}: give that value, such as --pixel-max {likely}, or scale it to 0 to 1"
    )


def _white(dtype: np.dtype, high: float, pixel_max: float | None, cast: bool) -> float | None:
    if dtype.kind == "f":
        return 1 if high <= 1 + _ROUNDING else pixel_max
    if pixel_max and pixel_max <= np.iinfo(dtype).max:
        return pixel_max
    if high == 1:
        return 1
    if dtype.itemsize == 1 or (cast and high <= 255):
        return 255
    # Only data that uses its top bit is known to fill 16 bits.
    return pixel_max or (_16_BITS if _16_BITS // 2 < high <= _16_BITS else None)


def _fits(low: float, high: float, white: float) -> bool:
    return bool(low >= -_ROUNDING and high <= white + _ROUNDING)
