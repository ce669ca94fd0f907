"""A model with randomness of an unknown kind. Its draws stand in for members (EOT)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.core.devices import precise
from ompcli.core.draws import Draws
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import is_right, margin, split_logits

_COMPARING_DRAWS = 16
"""The draws on which two candidates are compared. The winner is scored on fresh ones."""
_CERTAIN = 5.0
"""Deviations: well past the 3.1 that leave 0.1% of draws, since a few draws estimate them."""


@dataclass(eq=False)
class RandomModel(AttackedModel):
    is_noisy = True
    is_random = True
    eot_draws = 8

    def batch_for(self, images: Tensor | torch.Size, draws: int = 0) -> int:
        # Each draw holds its own graph until the gradient is taken.
        full = super().batch_for(images)
        return max(1, min(full, 4 * full // (draws or self.eot_draws)))

    def forward(self, images: Tensor, bfloat16: bool = False) -> Tensor:
        return self._repeated(images, bfloat16, self.eot_draws)

    def logits(self, images: Tensor, *, searching: bool = False) -> Tensor:
        return torch.cat([AttackedModel.logits(self, images) for _ in range(_COMPARING_DRAWS)])

    def eot_logits(self, images: Tensor, draws: Draws, key: str, count: int) -> Tensor:
        return self._repeated(images, False, count)

    def chances(
        self, images: Tensor, logits: Tensor, labels: Tensor, draws: Draws, count: int
    ) -> Tensor:
        answers = [is_right(AttackedModel.logits(self, images), labels) for _ in range(count)]
        return precise(torch.stack(answers)).mean(0)

    def never_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        lead = margin(logits, classes)
        return super().never_gives(logits, classes) & ~(lead.mean(0) <= _CERTAIN * lead.std(0))

    def always_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        lead = -margin(logits, classes)
        return super().always_gives(logits, classes) & (lead.mean(0) > _CERTAIN * lead.std(0))

    def score(self, logits: Tensor, labels: Tensor, lead: Tensor | None = None) -> Tensor:
        """Rank by the mean margin, which a few draws estimate better than the share wrong."""
        return precise(margin(logits, labels)).mean(0).nan_to_num(torch.inf)

    def class_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean margin less two deviations, as a single member's."""
        true, others = split_logits(logits, labels)
        margins = true[..., None] - others
        scatter = (margins - margins.mean(0)).square().mean(0).sqrt()
        return (margins.mean(0) - 2 * scatter).nan_to_num(torch.inf, torch.inf)[None]

    def _repeated(self, images: Tensor, bfloat16: bool, count: int) -> Tensor:
        # Pass by pass: noise on the weights is drawn once for a batch.
        return torch.cat([self._run(images, bfloat16) for _ in range(count)])
