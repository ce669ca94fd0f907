"""Finds the logits in whatever a network returns."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ompcli.core.errors import InputError

_NOT_LOGITS = re.compile(r"aux|feat|embed|hidden|pool|loss", re.IGNORECASE)
_LOGITS = re.compile(r"logit", re.IGNORECASE), re.compile(r"prob|score|pred|cl(as)?s|out", re.I)


def logits_in(output: object, count: int, module: nn.Module) -> Tensor:
    """Return [count, scores] from a tensor, a tuple, a dict or an object with `.logits`."""
    found = list(_values(output, ""))
    rows = [(name, each) for name, value in found if (each := as_rows(value, count)) is not None]
    if not rows:
        gave = " and ".join(f"{value.dtype} {tuple(value.shape)}" for _, value in found[:3])
        raise InputError(
            f"the network must give N x classes scores, and for {count} images gave "
            f"{gave or type(output).__name__}: return its logits"
        )
    widths = [(name, each.shape[1]) for name, each in rows]
    return rows[choose_output(widths, lambda: _feature_widths(module))][1]


def as_rows(value: Tensor, count: int) -> Tensor | None:
    """Return floats as [count, scores], whichever axes of size 1 they have gained or lost."""
    sizes = [size for size in value.shape if size != 1]
    if not value.is_floating_point() or (count > 1 and sizes[:1] != [count]):
        return None
    if len(sizes) > 1 + (count > 1) or value.numel() == 0:
        return None
    return value if value.ndim == 2 and value.shape[0] == count else value.reshape(count, -1)


def choose_output(outputs: list[tuple[str, int]], features: Callable[[], Collection[int]]) -> int:
    """Return which of these names and widths is the logits'.

    A name decides. Without one, it is the first that is not as wide as a linear layer's input.
    """
    if len(outputs) == 1:
        return 0
    taken = features()

    def doubts(place: int) -> tuple[bool, ...]:
        name, width = outputs[place]
        logits, scores = (not pattern.search(name) for pattern in _LOGITS)
        return bool(_NOT_LOGITS.search(name)), logits, width in taken, scores, width == 1

    return min(range(len(outputs)), key=doubts)


def two_logits(logit: Tensor) -> Tensor:
    """Return the logits of classes 0 and 1 from the log-odds of class 1."""
    return torch.cat([-logit, logit], 1) / 2


def _values(output: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield name, output.dequantize() if output.is_quantized else output
    elif isinstance(output, np.ndarray):
        yield name, torch.from_numpy(output)
    elif getattr(output, "logits", None) is not None:
        yield from _values(output.logits, "logits")
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from _values(value, str(key))
    elif isinstance(output, tuple | list):
        for key, value in zip(
            getattr(output, "_fields", [name] * len(output)), output, strict=True
        ):
            yield from _values(value, key)
    elif is_dataclass(output) or isinstance(output, SimpleNamespace):
        yield from _values(vars(output), name)


def _feature_widths(module: nn.Module) -> set[int]:
    weights = (weight for weight in module.parameters() if weight.ndim > 1)
    return {weight.shape[1] for weight in weights if weight.shape[2:].numel() == 1}
