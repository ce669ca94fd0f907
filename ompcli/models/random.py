"""A target with randomness of an unknown kind. Its draws stand in for members."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.core.draws import Draws
from ompcli.models.attacked import AttackedModel, margin, split_logits

_EVIDENCE = 16
"""The draws on which the judge compares two candidates. The winner is scored on fresh ones."""
_HOPELESS = 5.0
"""Deviations: well past the 3.1 that leave 0.1% of draws, since a few draws estimate them."""


@dataclass(eq=False)
class RandomModel(AttackedModel):
    is_noisy = True
    is_random = True
    search_draws = 8

    def batch_for(self, images: Tensor | torch.Size, draws: int = 0) -> int:
        # Each draw holds its own graph until the gradient is taken.
        full = super().batch_for(images)
        return max(1, min(full, 4 * full // (draws or self.search_draws)))

    def search(self, images: Tensor, bfloat16: bool) -> Tensor:
        return self._repeated(images, bfloat16, self.search_draws)

    def logits(self, images: Tensor) -> Tensor:
        return torch.cat([AttackedModel.logits(self, images) for _ in range(_EVIDENCE)])

    def drawn(self, images: Tensor, bfloat16: bool, draws: Draws, stage: str, count: int) -> Tensor:
        return self._repeated(images, bfloat16, count or self.search_draws)

    def chances(
        self, images: Tensor, logits: Tensor, labels: Tensor, draws: Draws, count: int
    ) -> Tensor:
        answers = [self.right(AttackedModel.logits(self, images), labels) for _ in range(count)]
        return torch.stack(answers).double().mean(0)

    def settled(self, logits: Tensor, labels: Tensor) -> Tensor:
        lead = margin(logits, labels)
        return super().settled(logits, labels) & ~(lead.mean(0) <= _HOPELESS * lead.std(0))

    def harm(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Rank by the mean margin, which a few draws estimate better than the share wrong."""
        return margin(logits, labels).double().mean(0).nan_to_num(torch.inf)

    def shortfall(self, logits: Tensor, labels: Tensor) -> Tensor:
        true, others = split_logits(logits, labels)
        gaps = true[..., None] - others
        scatter = (gaps - gaps.mean(0)).square().mean(0).sqrt()
        return (gaps.mean(0) - 2 * scatter).nan_to_num(torch.inf, torch.inf)[None]

    def _repeated(self, images: Tensor, bfloat16: bool, count: int) -> Tensor:
        # Pass by pass: noise on the weights is drawn once for a batch.
        return torch.cat([self._run(images, bfloat16) for _ in range(count)])
