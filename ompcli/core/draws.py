"""Random draws keyed on seed, stage and image, so that no verdict depends on the batching."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Draws:
    seed: int
    index: Tensor
    """Each image's place in its split."""

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.seed, self.index[rows])

    def uniform(self, stage: str, *shape: int) -> Tensor:
        """Return [images, *shape] values in 0 to 1."""
        return self._stack([g.random(shape, np.float32) for g in self._generators(stage)])

    def normal(self, stage: str, *shape: int) -> Tensor:
        """Return [images, *shape] standard normal values."""
        return self._stack([g.standard_normal(shape, np.float32) for g in self._generators(stage)])

    def _generators(self, stage: str) -> Iterator[np.random.Generator]:
        key = zlib.crc32(stage.encode())
        return (np.random.default_rng([key, image, self.seed]) for image in self.index.tolist())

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
