"""Images from a folder of class folders."""

import hashlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ompcli.data.arrays import to_pixels
from ompcli.errors import InputError, first_line

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_TEST_SHARE = 0.2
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


def read_images(files: list[Path], shape: tuple[int, ...]) -> Tensor:
    """Return the files as [N, *shape] pixels, resized to cover the shape and cropped to it."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise InputError(f"the model takes {channels} channels, which images lack: give an .npz")
    images = (
        ImageOps.fit(_open(file), (width, height), Image.Resampling.BILINEAR) for file in files
    )
    mode = "L" if channels == 1 else "RGB"
    return to_pixels(np.stack([np.asarray(image.convert(mode)) for image in images]), "images")


def natural_shape(file: Path, side: int | None) -> tuple[int, int, int]:
    """Return the shape to train at: `side` if given, else the file's own, up to 64 pixels."""
    side = side or max(28, min(64, *_open(file).size))
    return 3, side, side


def _open(file: Path) -> Image.Image:
    """Return the picture as a viewer shows it: upright, in 8-bit RGB, over white."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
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
