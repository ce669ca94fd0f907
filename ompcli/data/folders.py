"""Which files of a folder are the images of a split, and of which class."""

import functools
import mimetypes
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from ompcli.core.errors import InputError
from ompcli.data.listing import Listing, is_plain_split, mentioned_split, split_kind
from ompcli.data.photos import can_open

_NO_CLASS = re.compile("(jpeg)?images?|imgs?|photos|pictures|data", re.I)
"""Folders that only gather images."""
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
    ".xmp", ".aae", ".npy", ".npz", ".parquet", ".log", ".py", ".ipynb",
}  # fmt: skip


@functools.cache
def photo_suffixes() -> frozenset[str]:
    return frozenset(Image.registered_extensions()) - _NOT_PHOTOS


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
    others = subfolders(train) if train and test else []
    return replace(listing, other_names=[_class_of(folder) for folder in others])


def flat_folder(folder: Path, classes: Collection[str] = ()) -> Path | None:
    """Return the folder, or its images/, if that holds images and there are no class folders."""
    inner = [each for each in subfolders(folder) if _has_photos(each)]
    if len(inner) == 1 and _NO_CLASS.fullmatch(inner[0].name) and inner[0].name not in classes:
        return flat_folder(inner[0], classes)
    return folder if not inner and _has_photos(folder) else None


def list_flat(folder: Path) -> Listing:
    """Return the images of a folder that has no class folders."""
    left_out = Counter[str]()
    return Listing(_photos(folder, left_out, False), None, left_out=dict(left_out))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [Path(entry) for entry in entries if entry.is_dir() and _is_shown(entry)]
    return sorted(found, key=lambda path: os.path.normcase(path.name))


def _has_photos(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(
            _has_photos(Path(entry)) if entry.is_dir() else _looks_like_photo(Path(entry))
            for entry in filter(_is_shown, entries)
        )


def _looks_like_photo(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in photo_suffixes() or suffix in _OTHER_PHOTOS:
        return True
    return not _is_sidecar(file.name) and file.is_file() and can_open(file)


def _splits(root: Path, classes: Collection[str]) -> dict[str, Path]:
    """Return the folder of class folders of each kind of split. Class folders alone have none."""
    folders = subfolders(root)
    found: dict[str, list[Path]] = {}
    for folder in folders:
        kind = split_kind(folder.name) or mentioned_split(folder.name)
        if kind and _is_nested(folder) and not flat_folder(folder, classes):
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
    _check_one_set(root)
    for folder in named:
        is_class = folder.name in classes or folder.name.lower() in _ALSO_CLASSES
        if (not is_class or len(named) == len(folders) > 1) and next(_files(folder), None):
            raise InputError(
                f"{folder} is named as a split, and has no class folders: put a folder per class "
                "under train/ and test/, or rename it if it is a class"
            )
    return {}


def _one(root: Path, kind: str, folders: list[Path]) -> Path:
    plain = [folder for folder in folders if is_plain_split(folder.name, kind)]
    best = plain or [folder for folder in folders if split_kind(folder.name)] or folders
    if len(best) > 1:
        names = " and ".join(folder.name for folder in best)
        raise InputError(f"{root} has several {kind} splits, {names}: keep one of them there")
    return best[0]


def _unwrapped(split: Path) -> Path:
    """Return the inner folder of seg_train/seg_train, as archives unpack."""
    inner = subfolders(split)
    is_wrapper = len(inner) == 1 and mentioned_split(inner[0].name) and _is_nested(inner[0])
    return _unwrapped(inner[0]) if is_wrapper else split


def _is_nested(folder: Path) -> bool:
    """Whether most of a folder's files lie in folders of their own."""
    loose = sum(not entry.is_dir() and not _is_sidecar(entry.name) for entry in _entries(folder))
    deeper = (file for inner in subfolders(folder) for file in _files(inner))
    return any(count >= loose for count, _ in enumerate(deeper, 1))


def _format_2_splits(root: Path) -> dict[str, Path]:
    folders = {folder.name.lower(): folder for folder in subfolders(root)}
    test = next((folders[name] for name in _FORMAT_2_TESTS if name in folders), None)
    splits = {"train": folders["train"]} if "train" in folders else {}
    return splits | {"test": test} if test and (splits or len(folders) == 1) else splits


def _listing(root: Path, is_split: bool, format_2: bool) -> Listing:
    files, names, left_out = list[Path](), list[str](), Counter[str]()
    for entry in _entries(root):
        if entry.is_dir():
            own = _photos(Path(entry), left_out, format_2)
            files += own
            names += [_class_of(Path(entry))] * len(own)
        elif Path(entry).suffix.lower() in photo_suffixes() | _OTHER_PHOTOS:
            left_out["are in no class folder"] += 1
    return Listing(files, names, is_split, dict(left_out))


def _class_of(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)


def _photos(folder: Path, left_out: Counter[str], format_2: bool) -> list[Path]:
    files = []
    for file in _files(folder):
        if file.suffix.lower() in photo_suffixes() or (not format_2 and _is_unlisted_photo(file)):
            files.append(file)
        elif not _is_sidecar(file.name):
            left_out["are in no format that Pillow reads"] += 1
    return files


def _check_one_set(root: Path) -> None:
    """Refuse a folder of several data sets, such as --save-png writes for several rows."""
    folders = subfolders(root)
    if folders and all(any(_is_nested(test) for test in f.glob("test/")) for f in folders):
        raise InputError(f"{root} holds several sets of images: give one, such as {folders[0]}")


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


def _is_shown(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith((".", "__MACOSX"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(filter(_is_shown, entries), key=lambda entry: os.path.normcase(entry.name))


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(folder / entry.name)
        else:
            yield folder / entry.name
