"""Pixels from image files, as a viewer shows them: upright, and over white."""

import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ompcli.core.errors import InputError, first_line
from ompcli.core.specs import Preprocessing
from ompcli.data.depth import find_white, range_error, scaled
from ompcli.data.listing import ImageFile
from ompcli.data.resize import LUMA, fit_photo
from ompcli.data.spool import CHUNK, Spool, collect

OWN_PNG = {"Software": "ompcli --save-png"}
"""Marks the PNG files that ompcli saves. In those 255 is white, whatever a model remembers."""

_MOST_PIXELS = 120_000_000
_FAULTS = (OSError, SyntaxError, ValueError)


class _Not8BitError(Exception):
    """A file has more than 8 bits, so all are read as floats."""


def read_photos(
    taken: list[ImageFile], files: Sequence[ImageFile], inputs: Preprocessing, name: str
) -> tuple[Tensor | Spool, float]:
    """Return some of the files, fitted to a model, and the stored value of white.

    All the files decide what is white, so that it does not depend on which are taken.
    """
    if inputs.channels not in (1, 3):
        raise InputError(
            f"the model takes {inputs.channels} channels, which images lack: give an .npz"
        )
    pixel_max = inputs.pixel_max
    with _quietly():
        shallow = 255.0
        if not inputs.rounds_to_8_bits:
            shallow = find_white(_8_bit_values(files), name, pixel_max)
        if shallow == 255:
            with suppress(_Not8BitError):
                chunks = _chunks(taken, inputs, partial(_read_8_bits, inputs))
                return collect(chunks, len(taken)), 255
        deep = find_white(_deep_values(files), name, pixel_max, cast=False)
        chunks = _chunks(taken, inputs, partial(_read_floats, inputs, shallow, deep))
        return collect(chunks, len(taken)), deep


def image_size(file: ImageFile) -> tuple[int, int]:
    with _quietly(), _opened(file) as stored:
        return ImageOps.exif_transpose(stored).size


def can_open(file: Path) -> bool:
    try:
        with _quietly(), Image.open(file):
            return True
    except Image.DecompressionBombError:
        return True  # Reading it then names the fault.
    except _FAULTS:
        return False


def is_own_png(image: Image.Image) -> bool:
    return OWN_PNG.items() <= image.info.items()


def _chunks(
    files: list[ImageFile], inputs: Preprocessing, read: Callable[[ImageFile], np.ndarray]
) -> Iterator[Tensor]:
    def stacked(part: list[ImageFile]) -> Tensor:
        arrays = np.stack([np.atleast_3d(read(file)) for file in part])
        return torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous()

    # Decoding frees the interpreter's lock, but for small files the lock is all there is.
    threads = torch.get_num_threads() if _size(files[0]) > 8192 else 1
    step = 1 + min(len(files), CHUNK // math.prod(inputs.shape)) // threads
    parts = [files[start : start + step] for start in range(0, len(files), step)]
    with ThreadPoolExecutor(threads) as workers:
        for start in range(0, len(parts), threads):
            yield from list(workers.map(stacked, parts[start : start + threads]))


def _size(file: ImageFile) -> int:
    with suppress(OSError):  # Reading it then names the fault.
        return len(file.read_bytes())
    return 0


def _8_bit_values(files: Sequence[ImageFile]) -> Iterator[np.ndarray]:
    """Yield the files' values, up to the first whose white is known in another way."""
    for file in files:
        with _opened(file) as stored:
            if is_own_png(stored) or _is_deep(stored):
                return
            values, _ = _values(stored, file)
        yield values


def _deep_values(files: Sequence[ImageFile]) -> Iterator[np.ndarray]:
    for file in files:
        with _opened(file) as stored:
            if not _is_deep(stored):
                continue
            values, _ = _values(stored, file)
        yield values


def _read_8_bits(inputs: Preprocessing, file: ImageFile) -> np.ndarray:
    with _opened(file) as stored:
        if _is_deep(stored) and not _is_read_as_8_bits(stored, file, inputs):
            raise _Not8BitError
        stored.load()
        ImageOps.exif_transpose(image := stored, in_place=True)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    colour = image if image.mode == "RGB" else image.convert("RGB")
    # An image that ompcli saved is what a model saw, and is not cropped a second time.
    is_fitted = is_own_png(stored) and image.size == (inputs.width, inputs.height)
    border = tuple(round(255 * v) for v in inputs.border)
    fitted = colour if is_fitted else fit_photo(colour, inputs, border)
    return np.asarray(fitted.convert("L") if inputs.channels == 1 else fitted)


def _is_read_as_8_bits(stored: Image.Image, file: ImageFile, inputs: Preprocessing) -> bool:
    """Whether a 16-bit file is rounded: as its model was trained, or as that loses nothing."""
    if stored.mode in ("I", "F") or inputs.pixel_max not in (None, 65535):
        return False
    return inputs.rounds_to_8_bits or not (_values(stored, file)[0] % 257).any()


def _read_floats(inputs: Preprocessing, shallow: float, deep: float, file: ImageFile) -> np.ndarray:
    with _opened(file) as stored:
        white = deep if _is_deep(stored) else 255 if is_own_png(stored) else shallow
        values, alpha = _values(stored, file)
    if (pixels := scaled(values.astype(np.float32), white)) is None:
        raise range_error(str(file), values.dtype, values.min(), values.max(), white)
    bands = np.atleast_3d(pixels.numpy())
    if alpha is not None:
        opacity = alpha[..., None] / np.float32(np.iinfo(alpha.dtype).max)
        bands = bands * opacity + (1 - opacity)
    if inputs.channels == 1 and bands.shape[2] == 3:
        is_grey = (bands[..., :1] == bands).all()
        bands = bands[..., :1] if is_grey else (bands @ LUMA)[..., None]
    fitted = [
        fit_photo(Image.fromarray(bands[..., band % bands.shape[2]]), inputs, inputs.border[band])
        for band in range(inputs.channels)
    ]
    return np.dstack([np.asarray(band) for band in fitted]).clip(0, 1)


def _values(stored: Image.Image, file: ImageFile) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the grey or colour values as they are stored, and any alpha channel."""
    if stored.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(stored)), None
    if not _is_deep(stored):
        mode = "RGBA" if stored.has_transparency_data else "RGB"
        values = np.asarray(ImageOps.exif_transpose(stored).convert(mode))
    elif (packing := _packing(stored)) == "LA;16B":
        values = _unpacked(file, "RGBA").view(">u2").astype(np.uint16)[..., [0, 0, 0, 1]]
    else:
        # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low.
        order = packing[-1].replace("N", sys.byteorder[0].upper())
        low = _unpacked(file, packing[:-1] + ("L" if order == "B" else "B"))
        values = _unpacked(file, packing).astype(np.uint16) << 8 | low
    return values[..., :3], values[..., 3] if values.shape[2] == 4 else None


def _is_deep(stored: Image.Image) -> bool:
    """Whether a file that is not yet decoded has more than 8 bits a channel."""
    return stored.mode.startswith(("I", "F")) or _packing(stored).startswith(
        ("RGB;16B", "RGB;16L", "RGB;16N", "RGBA;16", "RGBX;16", "LA;16")
    )


def _packing(stored: Any) -> str:
    """Return Pillow's raw mode: how the file lays a pixel out."""
    if stored.format not in ("PNG", "TIFF") or not stored.tile:
        return ""
    arguments = stored.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _unpacked(file: ImageFile, packing: str) -> np.ndarray:
    stored: Any
    with _opened(file) as stored:
        stored.tile = [
            tile._replace(args=packing if isinstance(tile.args, str) else (packing, *tile.args[1:]))
            for tile in stored.tile
        ]
        return np.array(ImageOps.exif_transpose(stored))


def _quietly() -> warnings.catch_warnings:
    # Pillow warns of large pictures and odd metadata. What matters is an error below.
    return warnings.catch_warnings(action="ignore")


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    try:
        source = file if isinstance(file, Path) else io.BytesIO(file.read_bytes())
        with Image.open(source) as stored:
            if stored.width * stored.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            yield stored
    except Image.DecompressionBombError:
        raise InputError(
            f"{file} has more than {_MOST_PIXELS // 10**6} megapixels: shrink or remove it"
        ) from None
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"cannot read {file} (it is no image): mend or remove it") from None
    except _FAULTS as error:
        raise InputError(f"cannot read {file} ({first_line(error)}): mend or remove it") from None
