"""What an attack sees, and the one definition of a right answer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ompcli.devices import batch_size_for, exact_float32, mixed_precision
from ompcli.draws import Draws


@dataclass(frozen=True)
class Target:
    """One or more classifiers, its members, that are attacked with one perturbation."""

    module: nn.Module
    """Frozen. Gives [members, batch, classes], or [batch, classes] for a single member."""
    device: torch.device
    batch_size: int | None = None

    def batch_for(self, images: Tensor) -> int:
        return self.batch_size or batch_size_for(self.device, images.shape)

    def search(self, images: Tensor, bfloat16: bool) -> Tensor:
        """Return one batch's logits [members, batch, classes], with a graph if one is asked for."""
        with mixed_precision(self.device, bfloat16):
            logits = self.module(images.to(memory_format=torch.channels_last)).float()
        return logits if logits.ndim == 3 else logits[None]

    def logits(self, images: Tensor) -> Tensor:
        """Return the logits that count: in float32, for any number of images."""
        with torch.no_grad(), exact_float32():
            batches = images.split(self.batch_for(images))
            return torch.cat([self.search(batch, bfloat16=False) for batch in batches], 1)

    def sample(self, logits: Tensor, draws: Draws, stage: str, count: int) -> Tensor:
        """Return [members, draws, batch, classes]. A model without noise has one draw."""
        return logits[:, None]

    @staticmethod
    def right(logits: Tensor, labels: Tensor) -> Tensor:
        """Return [..., batch]: whether each answer is right. A NaN never is."""
        return (logits.argmax(-1) == labels) & logits.isfinite().all(-1)

    def settled(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [batch]: whether an attacker has nothing left to gain on the image."""
        return ~self.right(logits, labels).any(0)

    def harm(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [batch], to rank an image's candidates: members wrong first, then the margin."""
        true, others = split_logits(logits, labels)
        margin = (others.amax(-1) - true).nan_to_num(torch.inf).double().mean(0)
        return (~self.right(logits, labels)).sum(0) + margin.atan() / math.pi


def split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true class's logit, and all logits with that one at minus infinity."""
    place = labels.expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, place)[..., 0], logits.scatter(-1, place, -torch.inf)
