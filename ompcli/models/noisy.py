"""A model whose logits carry Gaussian noise. Its module gives the noise-free logits."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor

from ompcli.core.devices import precise
from ompcli.core.draws import Draws
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import is_right, split_logits

_CERTAIN = NormalDist().inv_cdf(0.999)
"""A class this many deviations ahead leaves the true one under 0.1% of the draws."""


@dataclass(eq=False)
class NoisyModel(AttackedModel):
    is_noisy = True
    factor: Tensor = field(kw_only=True)
    """A [members, classes, features]: the noise adds A z to the logits, z ~ N(0, I)."""

    @cached_property
    def root(self) -> Tensor:
        """A narrower factor that gives the same decisions: [members, classes, <= classes]."""
        # The part that all classes share changes no decision, and can dwarf the rest in float32.
        centred = self.factor.cpu().double()
        centred = centred - centred.mean(1, keepdim=True)
        return torch.linalg.qr(centred.mT, mode="r").R.mT.float().to(self.device)

    @cached_property
    def deviations(self) -> Tensor:
        """[members, classes, classes]: the deviation of the gap between two logits."""
        return torch.cdist(precise(self.root), precise(self.root)).float().clamp_min(1e-12)

    def sample(self, logits: Tensor, normal: Tensor) -> Tensor:
        """Return [members, draws, batch, classes] for normal draws [batch, draws, width]."""
        return logits[:, None] + torch.einsum("mck,bdk->mdbc", self.root, normal.to(self.device))

    def query(self, images: Tensor) -> Tensor:
        normal = torch.randn(len(images), 1, self.root.shape[-1])
        return self.sample(super().query(images), normal)[:, 0]

    def eot_logits(self, images: Tensor, draws: Draws, key: str, count: int) -> Tensor:
        normal = draws.normal(key, count, self.root.shape[-1])
        return self.sample(self.forward(images), normal).flatten(0, 1)

    def chances(
        self, images: Tensor, logits: Tensor, labels: Tensor, draws: Draws, count: int
    ) -> Tensor:
        size, parts = max(1, 2**22 // (count * len(logits) * logits.shape[-1])), []
        for rows in (slice(start, start + size) for start in range(0, len(labels), size)):
            normal = draws[rows].normal("verifier", count, self.root.shape[-1])
            sampled = self.sample(logits[:, rows], normal)
            parts.append(precise(is_right(sampled, labels[rows])).mean(1))
        return torch.cat(parts, 1)

    def never_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self._certainly_wrong(logits, classes).all(0)

    def always_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        return (self._leads(logits, classes).amax(-1) < -_CERTAIN).all(0)

    def class_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        true, others = split_logits(logits, labels)
        margins = true[..., None] - others - _CERTAIN * self.deviations[:, labels]
        return margins.masked_fill(self._certainly_wrong(logits, labels)[..., None], torch.inf)

    def score(self, logits: Tensor, labels: Tensor, lead: Tensor | None = None) -> Tensor:
        """Rank by the odds of a wrong answer, which still differ where its chance rounds to 0."""
        if lead is not None:
            return super().score(logits, labels, lead)
        leads = precise(self._leads(logits, labels))
        log_right = torch.special.log_ndtr(-leads).sum(-1).nan_to_num(-torch.inf)
        log_wrong = torch.special.log_ndtr(leads).logsumexp(-1).nan_to_num(0).clamp_max(0)
        return log_wrong.logsumexp(0) - log_right.logsumexp(0)

    def _certainly_wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ~(self._leads(logits, labels).amax(-1) <= _CERTAIN)

    def _leads(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return how many deviations each class is ahead of the true one."""
        true, others = split_logits(logits, labels)
        return (others - true[..., None]) / self.deviations[:, labels]
