"""Labelled images, and the ways to take a part of them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ompcli.data.listing import ImageFile
from ompcli.data.spool import CHUNK, Spool


@dataclass(frozen=True)
class Split:
    name: str
    """The data set's name, or the last part of its path."""
    part: str
    """train or test."""
    classes: tuple[str, ...]
    pixels: Tensor | Spool
    """[N, C, H, W]: uint8, or float32 in 0 to 1."""
    labels: Tensor
    index: Tensor
    """Each image's place in the whole split."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """The images that were passed over, by a reason that completes "Left out 12 images that"."""
    files: Sequence[ImageFile] = ()
    """The whole split's files, if it has any. `index` counts in these."""
    white: float = 255
    """The stored value that was read as white."""
    is_labelled: bool = True
    """If not, `labels` are placeholders until a model's own answers replace them."""
    table: Path | None = None
    """The file that the labels came from, if it is apart from the images."""
    spellings: Sequence[str] = ()
    """`files`, as that table spells them."""
    row_digests: Sequence[bytes] = ()
    """Of arrays that hold both parts, each image's digest. `index` counts in these."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Split":
        taken = {name: getattr(self, name)[rows] for name in _TENSORS}
        return replace(self, **taken)

    def to(self, device: torch.device) -> "Split":
        return replace(self, **{name: getattr(self, name).to(device) for name in _TENSORS})

    def chunks(self, size: int) -> list["Split"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    def taken_files(self) -> list[ImageFile]:
        """Return the files of these images, if they came from files."""
        return [self.files[row] for row in self.index.tolist()] if self.files else []

    def file_names(self) -> list[str]:
        """Return each image's name in the user's data, or "" where it is a row of an array."""
        names = self.spellings or self.files
        return [str(names[row]) if names else "" for row in self.index.tolist()]

    def digest(self) -> str:
        """Return a hash of the images, their labels and their places."""
        digest = hashlib.sha256(str(self.pixels.shape).encode())
        cpu = torch.device("cpu")
        for chunk in self.chunks(1 + CHUNK // math.prod(self.shape)):
            digest.update(chunk.pixels.to(cpu).contiguous().numpy().data)
        for values in (self.labels, self.index):
            digest.update(values.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def images(self) -> Tensor:
        """Return the pixels as float32 in 0 to 1."""
        return as_images(self.pixels.to(self.labels.device))


_TENSORS = ("pixels", "labels", "index")


def as_images(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def draw_across_classes(labels: Tensor, count: int | None, seed: int) -> Tensor:
    """Return the sorted rows of a seeded draw in which each class keeps its share."""
    if count is None or count >= len(labels):
        return torch.arange(len(labels))
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled = labels.cpu().numpy()[order]
    depth = np.empty(len(labels))
    for label in np.unique(shuffled):
        rows = np.flatnonzero(shuffled == label)
        depth[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
    return torch.from_numpy(np.sort(order[np.argsort(depth, kind="stable")[:count]]))
