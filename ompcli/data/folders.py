"""Images from a folder of class folders."""

import hashlib
import math
import unicodedata
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ompcli.core.errors import InputError, first_line
from ompcli.core.specs import Preprocessing
from ompcli.data.spool import CHUNK

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_TEST_SHARE = 0.2
_MOST_PIXELS = 120_000_000
# Pillow cannot open these. Listing them turns a silent gap in the data into an error.
_OTHER_PHOTOS = {".heic", ".heif", ".jxl"}
_NOT_PHOTOS = {".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"}


def list_images(root: Path, part: str) -> tuple[list[tuple[Path, str]], tuple[str, ...]]:
    """Return one part's files, each with its class, and the names of all classes."""
    folders = {folder.name.lower(): folder for folder in _children(root) if folder.is_dir()}
    test = next((folders[name] for name in _TEST_FOLDERS if name in folders), None)
    train = folders.get("train")
    if train and test:
        classes = {name for _, name in _labelled(train)}
        files = _labelled(train if part == "train" else test)
    elif test and len(folders) == 1:
        files = _labelled(test) if part == "test" else []
        classes = {name for _, name in files}
    else:
        files = _labelled(train or root)
        classes = {name for _, name in files}
        files = [(file, name) for file, name in files if _is_held_out(file) == (part == "test")]
    if not files:
        raise InputError(
            f"{root} has no {part} images: put a folder per class under train/ and test/"
        )
    return files, tuple(sorted(classes))


def read_images(files: list[Path], inputs: Preprocessing) -> Iterator[Tensor]:
    """Yield the files as chunks of pixels, resized to cover the model's shape and cropped to it."""
    if inputs.channels not in (1, 3):
        raise InputError(
            f"the model takes {inputs.channels} channels, which images lack: give an .npz"
        )
    size, method = (inputs.width, inputs.height), Image.Resampling[inputs.interpolation.upper()]
    mode = "L" if inputs.channels == 1 else "RGB"

    def read(part: list[Path]) -> Tensor:
        fitted = (ImageOps.fit(_open(f), size, method, (1 - inputs.crop) / 2) for f in part)
        arrays = [np.atleast_3d(np.asarray(image.convert(mode))) for image in fitted]
        return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous()

    # Decoding frees the interpreter's lock, but for small files the lock is all there is.
    threads = torch.get_num_threads() if files[0].stat().st_size > 8192 else 1
    step = 1 + min(len(files), CHUNK // math.prod(inputs.shape)) // threads
    parts = [files[start : start + step] for start in range(0, len(files), step)]
    with ThreadPoolExecutor(threads) as workers:
        for start in range(0, len(parts), threads):
            with _quietly():
                chunks = list(workers.map(read, parts[start : start + threads]))
            yield from chunks


def image_size(file: Path) -> tuple[int, int]:
    with _quietly():
        return _open(file).size


def has_one_size(root: Path, part: str) -> bool:
    """Whether a spread of the part's images have one size."""
    files = list_images(root, part)[0]
    return len({image_size(file) for file, _ in files[:: 1 + len(files) // 32]}) == 1


def _quietly() -> warnings.catch_warnings:
    # Pillow warns of large pictures and odd metadata. What matters is an error below.
    return warnings.catch_warnings(action="ignore")


def _open(file: Path) -> Image.Image:
    """Return the picture as a viewer shows it: upright, in 8-bit RGB, over white."""
    try:
        with Image.open(file) as stored:
            if stored.width * stored.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError:
        raise InputError(
            f"{file} has more than {_MOST_PIXELS // 10**6} megapixels: shrink or remove it"
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {file} ({first_line(error)}): mend or remove it") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(f"{file} has 32-bit pixels of unknown range: save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _children(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def _photos(folder: Path, suffixes: set[str]) -> Iterator[Path]:
    for path in _children(folder):
        if path.is_dir():
            yield from _photos(path, suffixes)
        elif path.suffix.lower() in suffixes:
            yield path


def _labelled(root: Path) -> list[tuple[Path, str]]:
    suffixes = (set(Image.registered_extensions()) | _OTHER_PHOTOS) - _NOT_PHOTOS
    return [
        (file, unicodedata.normalize("NFC", folder.name))
        for folder in _children(root)
        if folder.is_dir()
        for file in _photos(folder, suffixes)
    ]


def _is_held_out(file: Path) -> bool:
    # By content, so that adding or renaming photos never moves one between the parts.
    return hashlib.sha256(file.read_bytes()).digest()[0] < 256 * _TEST_SHARE
