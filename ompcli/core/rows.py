"""A dataclass of tensors that have one row each for the same things."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


class Rows:
    """Indexing and joining apply to every field that is a tensor. The others are shared."""

    def __len__(self) -> int:
        return len(next(value for value in vars(self).values() if isinstance(value, Tensor)))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        fields = {k: v[rows] if isinstance(v, Tensor) else v for k, v in vars(self).items()}
        return type(self)(**fields)

    def split(self, size: int) -> list[Self]:
        if len(self) <= size:
            return [self]
        return [self[start : start + size] for start in range(0, len(self), size)]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = {
            name: torch.cat([vars(part)[name] for part in parts]) if isinstance(v, Tensor) else v
            for name, v in vars(parts[0]).items()
        }
        return type(parts[0])(**fields)
