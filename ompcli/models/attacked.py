"""What an attack sees, and the one definition of a right answer."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ompcli.core.devices import batch_size_for, exact_float32, mixed_precision
from ompcli.core.draws import Draws


@dataclass(eq=False)
class AttackedModel:
    """One or more classifiers, its members, that are attacked with one perturbation."""

    module: nn.Module
    """Frozen. Gives [members, batch, classes], or [batch, classes] for a single member."""
    device: torch.device
    batch_size: int | None = None
    probabilities: bool = False
    """Whether the module ends in a softmax, which is then undone."""
    channels_last: bool = True
    has_gradients: bool = True
    autocast: bool = True
    """Whether a search may run it in bfloat16."""
    width: int | None = None
    """As `batch_size_for` takes it."""

    is_noisy: ClassVar[bool] = False
    """Whether its answers vary from query to query."""
    is_random: ClassVar[bool] = False
    """Whether even `search` and `logits` vary."""
    search_draws: ClassVar[int] = 0

    def batch_for(self, images: Tensor | torch.Size, draws: int = 0) -> int:
        """Return the images in a batch, if each is to get `drawn` with this many draws."""
        shape = images.shape if isinstance(images, Tensor) else images
        return self.batch_size or batch_size_for(self.device, shape, self.width)

    def search(self, images: Tensor, bfloat16: bool) -> Tensor:
        """Return one batch's logits [members, batch, classes], with a graph if one is asked for."""
        return self._run(images, bfloat16)

    def logits(self, images: Tensor) -> Tensor:
        """Return the logits that count: in float32, for any number of images."""
        with torch.no_grad(), exact_float32():
            batches = images.split(AttackedModel.batch_for(self, images))
            return torch.cat([self._run(batch, bfloat16=False) for batch in batches], 1)

    def query(self, images: Tensor) -> Tensor:
        """Return what one query gives: each member's logits, with a fresh draw of any noise."""
        return self._run(images, bfloat16=False)

    def drawn(self, images: Tensor, bfloat16: bool, draws: Draws, stage: str, count: int) -> Tensor:
        """Return `search`'s logits, or with a `count`, that many draws of each as members."""
        return self.search(images, bfloat16)

    def chances(
        self, images: Tensor, logits: Tensor, labels: Tensor, draws: Draws, count: int
    ) -> Tensor:
        """Return [members, batch]: the chance of a right answer, on draws that no attack saw."""
        return self.right(logits, labels).double()

    @staticmethod
    def right(logits: Tensor, labels: Tensor) -> Tensor:
        """Return [..., batch]: whether each answer is right. A NaN never is."""
        return (logits.argmax(-1) == labels) & logits.isfinite().all(-1)

    def settled(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [batch]: whether an attacker has nothing left to gain on the image."""
        return ~self.right(logits, labels).any(0)

    def harm(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [batch], to rank an image's candidates: members wrong first, then the margin."""
        mean = margin(logits, labels).nan_to_num(torch.inf).double().mean(0)
        return (~self.right(logits, labels)).sum(0) + mean.atan() / math.pi

    def shortfall(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [members, batch, classes]: what each class must gain to start changing answers.

        It is infinite for the true class, and for a member that has nothing left to lose.
        """
        true, others = split_logits(logits, labels)
        fallen = ~self.right(logits, labels)
        return (true[..., None] - others).masked_fill(fallen[..., None], torch.inf)

    def _run(self, images: Tensor, bfloat16: bool) -> Tensor:
        count = len(images)
        if self.device.type == "cuda":
            # cuDNN plans each new shape for longer than it then computes, so few are allowed.
            full = AttackedModel.batch_for(self, images)
            size = max(full // 8, min(full, 2 ** (count - 1).bit_length()))
            if count < size:
                images = torch.cat([images, images[:1].detach().expand(size - count, -1, -1, -1)])
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        with mixed_precision(self.device, bfloat16):
            # A copy, since a module may normalise its input in place.
            logits = self.module(images.clone(memory_format=layout)).float()
        if self.probabilities:
            logits = logits.clamp_min(torch.finfo(torch.float32).tiny).log()
        return (logits if logits.ndim == 3 else logits[None])[:, :count]


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [..., batch]: how far the best other class is ahead of the true one."""
    true, others = split_logits(logits, labels)
    return others.amax(-1) - true


def split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true class's logit, and all logits with that one at minus infinity."""
    place = labels.expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, place)[..., 0], logits.scatter(-1, place, -torch.inf)
