"""What an attack climbs. Each takes logits [members, batch, classes] and gives [batch]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.models.attacked import split_logits

_SPREAD = 3.0
"""The deviation that an image's logits are scaled to: about a trained network's own."""


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The papers' loss, averaged over members. Its gradient vanishes as the softmax saturates."""
    targets = labels.expand(len(logits), -1)
    return functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none").mean(0)


def rescaled(logits: Tensor) -> Tensor:
    spread = logits.detach().std(-1, keepdim=True)
    return logits * torch.where(spread > 0, _SPREAD / spread, 1)


def soft_margin(logits: Tensor, labels: Tensor, sharpness: float = 1.0) -> Tensor:
    """The log-sum-exp of the other logits less the true one, whatever the logits' scale.

    Members that are still right weigh most: the plain mean would spend the radius on making wrong
    ones more wrong.
    """
    true, others = split_logits(rescaled(logits), labels)
    weights = functional.logsigmoid(true - others.amax(-1)).detach().softmax(0)
    return (weights * ((sharpness * others).logsumexp(-1) / sharpness - true)).sum(0)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"margin": soft_margin, "ce": cross_entropy}
