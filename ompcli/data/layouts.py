"""Tells which way a data set of image files is laid out, and lists it."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.outputs import is_per_image_table
from ompcli.data.folders import flat_folder, list_flat, list_images, subfolders
from ompcli.data.listing import Listing, mentioned_split, split_kind
from ompcli.data.parquet import PARQUET_SUFFIXES, list_parquet
from ompcli.data.photos import can_open
from ompcli.data.tables import TABLE_SUFFIXES, NoImagesError, list_table, read_label_list

_TABLE_NAMES = "label|annotation|metadata|truth|solution"
_KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
_DEVKIT_LABELS = "ILSVRC2012_validation_ground_truth.txt"


def find_images(
    path: Path, part: str, classes: Collection[str] = (), labels: Path | None = None
) -> Listing:
    """Return the images that hold a part. A folder named as one of `classes` is a class."""
    suffix = path.suffix.lower()
    if labels:
        if not path.is_dir() or labels.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"--labels {labels} does not go with {path}: it gives the labels of an .npy file, "
                "or is a CSV or TSV of the file names and labels of a folder"
            )
        return _labelled_by(labels, part, path)
    if path.is_dir():
        return _in_folder(path, part, classes)
    if suffix in TABLE_SUFFIXES:
        return list_table(path, part)
    if suffix in PARQUET_SUFFIXES:
        return list_parquet(path, [path], part)
    if can_open(path):
        return Listing([path], None)
    raise InputError(
        f"{path} is no image that Pillow reads, nor a .csv, .tsv, .parquet, .npy or .npz file: "
        "save it as one of these, or unpack it if it is an archive"
    )


def _in_folder(root: Path, part: str, classes: Collection[str]) -> Listing:
    if (root / _KAGGLE_IMAGENET).is_dir():
        root /= _KAGGLE_IMAGENET
    if flat := flat_folder(root, classes):
        return _with_table(flat, root, part) or list_flat(flat)
    if shards := _shards(root):
        return list_parquet(root, shards, part)
    folders = subfolders(root)
    splits = {split_kind(each.name): each for each in folders if each.name not in classes}
    flats = {kind: flat_folder(each, classes) for kind, each in splits.items() if kind}

    def labelled(kind: str) -> Listing | None:
        folder = flats.get(kind)
        return _with_table(folder, root, part) if folder else None

    # A test set often has no labels, and the validation set then stands for it.
    test = None
    for kind in (kind for kind in ("test", "val") if kind in flats):
        if (test := labelled(kind)) or not flats[kind]:
            break
    if test and part == "test":
        return replace(test, is_split=True)
    if train := labelled("train"):
        return replace(train, is_split=train.is_split or test is not None)
    unlabelled = flats.get("test") or flats.get("val")
    if part == "test" and unlabelled and all(flats.values()) and len(flats) == len(folders):
        return replace(list_flat(unlabelled), is_split=True)
    listing = list_images(root, part, classes)
    return replace(listing, is_split=True) if test else listing


def _shards(root: Path) -> list[Path]:
    """Return the Parquet files of a folder that has no class folders of images."""
    folders = [root, *subfolders(root)[:20]]
    folders += [inner for folder in folders[1:] for inner in subfolders(folder)[:20]]
    if any(flat_folder(folder) for folder in folders):
        return []
    return sorted(file for folder in folders for file in folder.glob("[!.]*.parquet"))


def _with_table(flat: Path, root: Path, part: str) -> Listing | None:
    """Return a flat folder's images with their labels, if a table under `root` is named for it."""
    if next(flat.glob("ILSVRC2012_val_*"), None) and (known := _imagenet_labels(flat)):
        return _labelled_by(known, part, flat)
    places = [flat, *(each for each in flat.parents if each.is_relative_to(root))]
    own = {place.name.casefold() for place in places}
    kinds = {split_kind(place.name) for place in places}
    found = []
    for file in (file for place in places for file in sorted(place.glob("[!.]*.[ctCT]??"))):
        kind = mentioned_split(file.stem)
        is_named = re.search(_TABLE_NAMES, file.stem, re.I) or file.stem.casefold() in own or kind
        is_ours = kind is None or kind in kinds or not any(kinds)
        is_table = file.suffix.lower() in TABLE_SUFFIXES and file.is_file()
        if is_table and is_named and is_ours and not is_per_image_table(file):
            with suppress(NoImagesError):
                found.append((kind, list_table(file, part, flat)))
    tables = {kind: [it for k, it in found if k == kind and it.names] for kind, _ in found}
    test = tables.get("test") or tables.get("val")
    is_split = bool(test and tables.get("train"))
    chosen = [listing for each in tables.values() for listing in each]
    if is_split:
        chosen = test if part == "test" and test else tables["train"]
    if len(chosen) > 1:
        raise InputError(
            f"{chosen[0].table} and {chosen[1].table} both label {flat}: give one as --labels"
        )
    return replace(chosen[0], is_split=is_split or chosen[0].is_split) if chosen else None


def _imagenet_labels(folder: Path) -> Path | None:
    """Return the labels of ImageNet's validation images, where Kaggle or the devkit puts them."""
    names = ("LOC_val_solution.csv", f"ILSVRC2012_devkit_t12/data/{_DEVKIT_LABELS}")
    places = (place / name for place in folder.resolve().parents[:4] for name in names)
    return next(filter(Path.is_file, places), None)


def _labelled_by(table: Path, part: str, folder: Path) -> Listing:
    if table.name != _DEVKIT_LABELS:
        return list_table(table, part, folder)
    from scipy.io import loadmat  # It is slow to import.

    # The devkit numbers the classes in an order that no model uses.
    if not (meta := table.with_name("meta.mat")).is_file():
        raise InputError(f"{table} has the devkit's own class numbers: put its meta.mat beside it")
    ids = {str(row[0]): str(row[1]) for row in loadmat(meta, squeeze_me=True)["synsets"]}
    listing = list_flat(folder)
    numbers = read_label_list(table, len(listing.files))
    try:
        places = [int(Path(str(file)).stem.rpartition("_")[2]) - 1 for file in listing.files]
        return replace(listing, names=[ids[numbers[place]] for place in places], table=table)
    except (ValueError, LookupError):
        raise InputError(
            f"{table} does not label every file of {folder}: keep only ImageNet's own there"
        ) from None
