"""Random draws keyed on seed, image and purpose, so that no draw depends on the batching."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Randomness(Protocol):
    """Draws for each image of a batch. `key` names what they are for."""

    def uniform(self, key: str, *shape: int) -> Tensor:
        """Return [images, *shape] values in 0 to 1."""

    def normal(self, key: str, *shape: int) -> Tensor:
        """Return [images, *shape] standard normal values."""


@dataclass(frozen=True)
class StreamDraws:
    """Draws from torch's own stream, on the images' device, as training needs them."""

    images: Tensor

    def uniform(self, key: str, *shape: int) -> Tensor:
        return torch.rand(len(self.images), *shape, device=self.images.device)

    def normal(self, key: str, *shape: int) -> Tensor:
        return torch.randn(len(self.images), *shape, device=self.images.device)


@dataclass(frozen=True)
class Draws:
    """Draws that depend on the seed, the image and the key alone."""

    seed: int
    index: Tensor
    """Each image's place in its split."""

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.seed, self.index[rows])

    def uniform(self, key: str, *shape: int) -> Tensor:
        return self._stack([g.random(shape, np.float32) for g in self._generators(key)])

    def normal(self, key: str, *shape: int) -> Tensor:
        return self._stack([g.standard_normal(shape, np.float32) for g in self._generators(key)])

    def _generators(self, key: str) -> Iterator[np.random.Generator]:
        number = zlib.crc32(key.encode())
        return (np.random.default_rng([number, image, self.seed]) for image in self.index.tolist())

    def _stack(self, values: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(values)).to(self.index.device)


def seed_stream(seed: int, *stage: int) -> None:
    """Start torch's random stream for one stage, so that a resumed job needs no stored stream."""
    torch.manual_seed(int(np.random.SeedSequence([*stage, seed]).generate_state(1)[0]))


@contextmanager
def own_stream(device: torch.device, seed: int, *stage: int) -> Iterator[None]:
    """Run a block on a stage's stream, and leave the caller's as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_stream(seed, *stage)
        yield
