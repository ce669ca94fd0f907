"""Adversarial training's images, in Linf: PGD, and N-FGSM as a setting of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.attacks.ascent import Reading, ascend
from ompcli.attacks.losses import cross_entropy
from ompcli.defences.base import Batch, Perturb
from ompcli.threat import Linf


@dataclass(frozen=True)
class Adversary(Perturb):
    eps: float
    steps: int
    step_size: float
    noise: float = 1.0
    """The random start lies within this many radii of the image."""
    reach: float = 1.0
    """Iterates are projected to this many radii."""
    as_published: bool = False
    """The OMP authors' way: in evaluation mode, on a random path per step (Eq. 6)."""

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        return self.attack(net, batch, self.eps, self.step_size)

    def seen(self, net: Network, batch: Batch) -> list[Tensor]:
        """Return the images that a step passes through the network."""
        return [self(net, batch)]

    def attack(
        self, net: Network, batch: Batch, eps: Tensor | float, step_size: Tensor | float
    ) -> Tensor:
        """Climb the cross-entropy. The radius and the step may be [batch, 1, 1, 1]."""
        start = batch.images + self.noise * eps * torch.empty_like(batch.images).uniform_(-1, 1)
        with evaluating(net, self.as_published):
            return self.climb(
                net,
                batch,
                lambda logits: cross_entropy(logits, batch.labels),
                start,
                eps,
                step_size,
            )

    def climb(
        self,
        net: Network,
        batch: Batch,
        loss: Callable[[Tensor], Tensor],
        start: Tensor,
        eps: Tensor | float,
        step_size: Tensor | float,
    ) -> Tensor:
        # Paths without a tail cost no more than one, so all are attacked.
        one_path = self.as_published or (net.has_tail and not batch.split_across_paths)

        def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
            paths = [batch.paths[int(torch.randint(len(batch.paths), ()))]] if one_path else None
            return Reading(loss(batch.logits(net, points, paths)))

        threat, steps = Linf(self.reach * eps), [step_size] * self.steps  # type: ignore[arg-type]
        return ascend(objective, batch.images, start.clamp(0, 1), threat, steps).images


@contextmanager
def evaluating(net: Network, wanted: bool = True) -> Iterator[None]:
    """Take a network that is in training into evaluation mode for a while."""
    if wanted:
        net.eval()
    yield
    if wanted:
        net.train()
