"""Pixels that are too many for memory, in a file that vanishes with the process."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

import torch
from torch import Tensor

from ompcli.core.files import cache_folder

IN_MEMORY = 160 * 2**20
"""Bytes. CIFAR's training images just fit."""
CHUNK = 2**22
"""The values that a reader should hold at once."""


def scratch_file() -> IO[bytes]:
    """Return a nameless file: in the cache if that can be written, as /tmp is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()


class _Store:
    def __init__(self, chunks: Iterable[Tensor]) -> None:
        self.file, self.count = scratch_file(), 0
        weakref.finalize(self, self.file.close)
        for chunk in chunks:
            self.file.write(chunk.contiguous().numpy().data)
            self.count += len(chunk)
            self.shape, self.dtype = chunk.shape[1:], chunk.dtype


class Spool:
    """Stands for a tensor [N, C, H, W]. Indexing it reads nothing; `to` does."""

    def __init__(self, store: _Store, rows: Tensor) -> None:
        self._store, self._rows = store, rows
        self.shape = torch.Size([len(rows), *store.shape])
        self.nbytes = math.prod(self.shape) * store.dtype.itemsize

    def __getitem__(self, rows: Tensor | slice) -> "Spool":
        return Spool(self._store, self._rows[rows])

    def to(self, device: torch.device) -> Tensor:
        pixels, file = torch.empty(self.shape, dtype=self._store.dtype), self._store.file
        for image, row in zip(pixels.numpy(), self._rows.tolist(), strict=True):
            file.seek(row * image.nbytes)
            file.readinto(image)  # type: ignore[attr-defined]
        return pixels.to(device)


def collect(chunks: Iterator[Tensor], count: int = 0) -> Tensor | Spool:
    """Return the chunks joined: in memory if they fit. The images' `count` tells that early."""
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        size += chunk.nbytes
        if max(size, count * chunk.nbytes // max(1, len(chunk))) > IN_MEMORY:
            store = _Store(itertools.chain(held, chunks))
            return Spool(store, torch.arange(store.count))
    return torch.cat(held)
