"""Which files of a folder are the images of a split, and of which class."""

import mimetypes
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ompcli.core.errors import InputError
from ompcli.data.photos import can_open

_SPLITS = {
    "train": "train|training",
    "test": "test|testing",
    "val": "val|valid|validation|validate|eval|evaluation|dev|holdout",
}
"""Each kind of split and its spellings. Evaluation takes val only where there is no test."""
_AFFIX = r"(?:[\W_\d]|seg|sets?|data|images?|imgs?|split)*"
_ALSO_CLASSES = ("train", "valid")
_FORMAT_2_TESTS = ("test", "val", "valid", "validation")

# Pillow reads none of these without a plugin. Of a camera's raw file it would read the thumbnail.
_OTHER_PHOTOS = {
    ".avif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".exr", ".hdr", ".svg", ".dcm", ".dicom",
    ".ima", ".nii", ".svs", ".czi", ".nd2", ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf",
    ".iiq", ".kdc", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2",
    ".srf", ".srw", ".x3f",
}  # fmt: skip
_NOT_PHOTOS = {".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"}
_SIDECARS = {
    ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".ini", ".db",
    ".xmp", ".aae", ".log", ".py", ".ipynb",
}  # fmt: skip


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    names: list[str]
    """Each file's class folder."""
    is_split: bool
    """Whether the files are the part that was asked for. If not, both parts come from them."""
    left_out: dict[str, int]


def list_images(
    root: Path, part: str, classes: Collection[str] = (), *, format_2: bool = False
) -> Listing:
    """Return the images that hold a part. A folder of images named as one of `classes` is no split.

    With `format_2`, splits and images are known by the few names that runs of that format knew.
    """
    splits = _format_2_splits(root) if format_2 else _splits(root, classes)
    train, test = splits.get("train"), splits.get("test") or splits.get("val")
    folder = (train if part == "train" else test) if test else train or root
    listing = _listing(folder, test is not None, format_2) if folder else None
    if not (listing and listing.files):
        raise InputError(
            f"{root} has no {part} images: put a folder per class under train/ and test/"
        )
    return listing


def split_kind(name: str) -> str | None:
    """Return train, test or val for a name such as Training, test_set or seg_train."""
    for kind, words in _SPLITS.items():
        if re.fullmatch(f"{_AFFIX}(?:{words}){_AFFIX}", name.lower()):
            return kind
    return None


def _splits(root: Path, classes: Collection[str]) -> dict[str, Path]:
    """Return the folder of class folders of each kind of split. Class folders alone have none."""
    folders = _folders(root)
    found: dict[str, list[Path]] = {}
    for folder in folders:
        if (kind := split_kind(folder.name) or _mentioned(folder.name)) and _is_nested(folder):
            found.setdefault(kind, []).append(folder)
    named = [folder for folder in folders if split_kind(folder.name)]
    if len(found) == 1 and len(folders) > 1:
        if all(folder.name in classes for folder in folders):
            return {}
        # A name such as train_station is a split only beside another split, or alone.
        found = {kind: kept for kind in found if (kept := [f for f in found[kind] if f in named])}
    if found:
        if "test" in found:
            found.pop("val", None)
        return {kind: _unwrapped(_one(root, kind, each)) for kind, each in found.items()}
    if len(folders) == 1 and _is_nested(folders[0]):
        return _splits(folders[0], classes)  # An archive that was unpacked into a folder.
    for folder in named:
        is_class = folder.name in classes or folder.name.lower() in _ALSO_CLASSES
        if (not is_class or len(named) == len(folders) > 1) and next(_files(folder), None):
            raise InputError(
                f"{folder} is named as a split, and has no class folders: put a folder per class "
                "under train/ and test/, or rename it if it is a class"
            )
    return {}


def _mentioned(name: str) -> str | None:
    """Return the kind of split that is a word of a name such as cifar10_train or FruitsTest."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next(filter(None, map(split_kind, words)), None)


def _one(root: Path, kind: str, folders: list[Path]) -> Path:
    plain = [folder for folder in folders if re.fullmatch(_SPLITS[kind], folder.name.lower())]
    best = plain or [folder for folder in folders if split_kind(folder.name)] or folders
    if len(best) > 1:
        names = " and ".join(folder.name for folder in best)
        raise InputError(f"{root} has several {kind} splits, {names}: keep one of them there")
    return best[0]


def _unwrapped(split: Path) -> Path:
    """Return the inner folder of seg_train/seg_train, as archives unpack."""
    inner = _folders(split)
    is_wrapper = len(inner) == 1 and _mentioned(inner[0].name) and _is_nested(inner[0])
    return _unwrapped(inner[0]) if is_wrapper else split


def _is_nested(folder: Path) -> bool:
    """Whether most of a folder's files lie in folders of their own."""
    loose = sum(not entry.is_dir() and not _is_sidecar(entry.name) for entry in _entries(folder))
    deeper = (file for inner in _folders(folder) for file in _files(inner))
    return any(count >= loose for count, _ in enumerate(deeper, 1))


def _format_2_splits(root: Path) -> dict[str, Path]:
    folders = {folder.name.lower(): folder for folder in _folders(root)}
    test = next((folders[name] for name in _FORMAT_2_TESTS if name in folders), None)
    splits = {"train": folders["train"]} if "train" in folders else {}
    return splits | {"test": test} if test and (splits or len(folders) == 1) else splits


def _listing(root: Path, is_split: bool, format_2: bool) -> Listing:
    suffixes = set(Image.registered_extensions()) - _NOT_PHOTOS
    files, names, left_out = [], [], Counter[str]()
    for entry in _entries(root):
        if not entry.is_dir():
            if Path(entry).suffix.lower() in suffixes | _OTHER_PHOTOS:
                left_out["are in no class folder"] += 1
            continue
        name = unicodedata.normalize("NFC", entry.name)
        for file in _files(Path(entry)):
            suffix = file.suffix.lower()
            if suffix in suffixes or (not format_2 and _is_unlisted_photo(file)):
                files.append(file)
                names.append(name)
            elif not _is_sidecar(file.name):
                left_out["are in no format that Pillow reads"] += 1
    return Listing(files, names, is_split, dict(left_out))


def _is_unlisted_photo(file: Path) -> bool:
    """Whether Pillow opens a file of a suffix that it does not list. Other photos are refused."""
    suffix = file.suffix.lower()
    if suffix in _NOT_PHOTOS or _is_sidecar(file.name) or not file.is_file():
        return False
    if suffix not in _OTHER_PHOTOS:
        if can_open(file):
            return True
        with file.open("rb") as stream:
            is_dicom = stream.read(132)[128:] == b"DICM"
        if not (is_dicom or mimetypes.types_map.get(suffix, "").startswith("image/")):
            return False
    raise InputError(
        f"{file} is a photo in a format that Pillow cannot read: convert the files of its kind "
        "to PNG, TIFF or JPEG, or remove them"
    )


def _is_sidecar(name: str) -> bool:
    return name.lower().endswith((*_SIDECARS, ":zone.identifier"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(shown, key=lambda entry: os.path.normcase(entry.name))


def _folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(folder / entry.name)
        else:
            yield folder / entry.name
