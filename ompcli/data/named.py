"""The data sets that have a name."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ompcli.core.errors import DataUnavailableError, InputError, OmpError, first_line
from ompcli.core.files import cache_folder, replacing
from ompcli.data.arrays import Arrays, to_labels, to_pixels
from ompcli.data.classes import numbered_classes

CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
_CLOTHES = (
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle boot",
)  # fmt: skip


@dataclass(frozen=True)
class NamedSet:
    loader: str | None
    """Its class in torchvision. None: it is bundled."""
    files: str
    """Where that keeps them."""
    shape: tuple[int, int, int]
    classes: tuple[str, ...] | None
    """None: the files name them."""
    flips: bool
    """Whether a mirrored image keeps its label."""


NAMED = {
    "cifar10": NamedSet("CIFAR10", "cifar-10-batches-py/*", (3, 32, 32), CIFAR10_CLASSES, True),
    "cifar100": NamedSet("CIFAR100", "cifar-100-python/*", (3, 32, 32), None, True),
    "fashion-mnist": NamedSet("FashionMNIST", "FashionMNIST/raw/*", (1, 28, 28), _CLOTHES, True),
    "mnist": NamedSet("MNIST", "MNIST/raw/*", (1, 28, 28), numbered_classes(10), False),
    "svhn": NamedSet("SVHN", "*_32x32.mat", (3, 32, 32), numbered_classes(10), False),
    "sample": NamedSet(None, "sample.npz", (1, 28, 28), _CLOTHES, True),
}


def read_named(name: str, part: str) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    """Return the pixels, labels and class names, after a download if need be."""
    entry = NAMED[name]
    if entry.loader is None:
        return _read_copy(named_files(name)[0], part, entry.classes)
    # Importing torchvision and checking its hashes takes seconds, so a decoded copy is kept.
    with suppress(InputError):
        return _read_copy(_copy(name, part), part, entry.classes)
    pixels, labels, classes = _decode(name, entry, part, _root())
    arrays: dict[str, Any] = {f"x_{part}": pixels, f"y_{part}": labels, "classes": classes}
    with suppress(OSError, OmpError), replacing(_copy(name, part)) as scratch:
        np.savez(scratch, **arrays)
    return pixels, labels, classes


def named_files(name: str) -> list[Path]:
    """Return the set's files that are on this machine."""
    root = _root() if NAMED[name].loader else Path(__file__).parent
    return sorted(root.resolve().glob(NAMED[name].files))


def _root() -> Path:
    return Path(os.environ.get("OMPCLI_DATA") or cache_folder()).expanduser()


def _copy(name: str, part: str) -> Path:
    """Return the place of a decoded copy of the files as they now are."""
    files = named_files(name)
    state = repr([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    digest = hashlib.sha256(state.encode()).hexdigest()[:16]
    return cache_folder() / "decoded" / f"{name}-{part}-{digest}.npz"


def _read_copy(
    path: Path, part: str, classes: tuple[str, ...] | None
) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    file = Arrays(path, part)
    assert file.labels is not None
    with np.load(path) as arrays:
        return (
            torch.cat(list(file.chunks(255))),
            file.labels,
            classes or tuple(arrays["classes"].tolist()),
        )


def _decode(
    name: str, entry: NamedSet, part: str, root: Path
) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    from torchvision import datasets

    assert entry.loader is not None
    which = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        dataset = _fetched(partial(getattr(datasets, entry.loader), **which), root, entry.loader)
    except Exception as error:  # A download, an archive and a reader each fail in their own way.
        raise DataUnavailableError(
            f"{name} is not in {root} and could not be downloaded ({first_line(error)}): "
            "point OMPCLI_DATA at a copy, or use --data sample, which needs no network"
        ) from None
    targets = np.asarray(dataset.labels if name == "svhn" else dataset.targets)
    pixels = to_pixels(np.asarray(dataset.data), name)
    return pixels, to_labels(targets, name), entry.classes or tuple(dataset.classes)


def _fetched(load: Callable[..., Any], root: Path, loader: str) -> Any:
    with suppress(Exception):
        return load(root, download=False)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{loader}.lock"):
        if not any(root.glob(f"{loader}/raw/*-ubyte")):
            return load(root, download=True)
        with suppress(Exception):  # Another command may have just fetched it.
            return load(root, download=False)
        # torchvision checks every hash but those of MNIST's kind, once unpacked: replace these.
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            dataset = load(scratch, download=True)
            shutil.copytree(Path(scratch, loader), root / loader, dirs_exist_ok=True)
        return dataset
