"""Margins and scales of logits [..., batch, classes]."""

import torch
from torch import Tensor

LARGEST = 1e15
"""Logits are clamped to this size, so that a class masked by -inf leaves all arithmetic finite."""
_MASKED_GAP = 8.0


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [..., batch]: whether each answer is right. One with a NaN never is."""
    top, answers = logits.max(-1)
    return (answers == labels) & ~top.isnan()


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [..., batch]: the largest other logit less the true one. Above 0 is a wrong answer."""
    true, others = split_logits(logits, labels)
    return others.amax(-1) - true


def split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true class's logit, and all logits with that one at minus infinity."""
    return of_class(logits, labels), logits.scatter(-1, _places(logits, labels), -torch.inf)


def of_class(logits: Tensor, classes: Tensor) -> Tensor:
    """Return [..., batch]: one class's value for each image."""
    return logits.gather(-1, _places(logits, classes))[..., 0]


def spread(logits: Tensor) -> Tensor:
    """Return [..., batch, 1]: the standard deviation of the logits, without masked classes.

    A model switches a class off with a logit such as -10,000, which would dwarf the rest. So going
    down from the third largest, the logits end at a gap of over 8 times the range above it.
    """
    ranked = logits.sort(-1, descending=True).values
    below = ranked - ranked[..., :1]
    ends = below[..., 3:] < (1 + _MASKED_GAP) * below[..., 2:-1]
    ends &= below[..., 2:-1] < 0
    live = torch.cat([torch.ones_like(below[..., :3]), (ends.cumsum(-1) == 0).to(below.dtype)], -1)
    count = live.sum(-1, keepdim=True)
    centred = (below - (below * live).sum(-1, keepdim=True) / count) * live
    return (centred.square().sum(-1, keepdim=True) / (count - 1)).sqrt()


def are_close(one: Tensor, other: Tensor, share: float) -> bool:
    """Whether logits agree within a share of their spread, beyond float32's own rounding."""
    ranked = one.sort(-1, descending=True).values
    # With two classes left unmasked, the spread is still the mask's.
    scale = spread(one).minimum(100 * ranked[..., :2].abs().amax(-1, keepdim=True))
    return torch.allclose(one, other, 2e-6, share * scale.nan_to_num().max().item(), equal_nan=True)


def largest_difference(expected: Tensor, found: Tensor) -> float:
    """Return the largest difference over the largest logit, or NaN if a logit is NaN or +inf.

    A masked class does not set that scale, and is held to its own size.
    """
    sizes = expected.abs().nan_to_num(0, 0)
    leading = sizes.gather(-1, expected.topk(min(2, expected.shape[-1])).indices).max()
    scale = sizes[sizes <= 100 * leading].max().clamp_min(1e-12)
    gaps = (found - expected).abs().masked_fill(expected.isneginf() & found.isneginf(), 0)
    return (gaps / sizes.maximum(scale)).max().item()


def _places(logits: Tensor, classes: Tensor) -> Tensor:
    return classes.expand(logits.shape[:-1])[..., None]
