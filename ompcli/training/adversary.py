"""Adversarial training's images and loss: PGD, and N-FGSM as a setting of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.archs.network import Network
from ompcli.attacks.engine import last_iterate
from ompcli.attacks.losses import cross_entropy
from ompcli.attacks.rules import Fixed
from ompcli.attacks.step import Evaluation, Runs
from ompcli.core.draws import StreamDraws
from ompcli.defences.base import Batch, Perturb
from ompcli.threats import find_threat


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
    norm: str = "linf"
    beta: float | None = None
    """The weight in TRADES's loss. None: the loss is the adversarial images' cross-entropy."""

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        share = batch.radius_share
        return self.attack(net, batch, share * self.eps, share * self.step_size)

    def with_at_least(self, steps: int) -> Self:
        """Return this adversary, or if it takes fewer steps, one that takes so many in the ball."""
        if steps <= self.steps:
            return self
        return replace(self, steps=steps, step_size=usual_step(self.eps, steps), noise=1, reach=1)

    def seen(self, net: Network, batch: Batch) -> list[Tensor]:
        """Return the images that a step passes through the network."""
        return [self(net, batch)] if self.beta is None else [batch.images, self(net, batch)]

    def prepared(self, net: Network, batch: Batch) -> list[Tensor]:
        """Return `seen` for a training step, after updating any state that the adversary keeps."""
        return self.seen(net, batch)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        return self.loss_on(net, batch, self.prepared(net, batch))

    def loss_on(self, net: Network, batch: Batch, seen: list[Tensor]) -> Tensor:
        logits = [batch.logits(net, images) for images in seen]
        loss = batch.cross_entropy(logits[0])
        return loss if self.beta is None else loss + self.beta * divergence(*logits).mean()

    def attack(
        self, net: Network, batch: Batch, eps: Tensor | float, step_size: Tensor | float
    ) -> Tensor:
        """Ascend the cross-entropy. The radius and the step may be [batch, 1, 1, 1]."""
        change = find_threat(self.norm).random_change(batch.images, StreamDraws(batch.images), "")
        start = batch.images + self.noise * eps * change
        with evaluating(net, self.as_published):
            return self.ascend(
                net,
                batch,
                lambda logits: cross_entropy(logits, batch.labels),
                start,
                eps,
                step_size,
            )

    def ascend(
        self,
        net: Network,
        batch: Batch,
        loss: Callable[[Tensor], Tensor],
        start: Tensor,
        eps: Tensor | float,
        step_size: Tensor | float,
    ) -> Tensor:
        def objective(points: Tensor, runs: Runs) -> Evaluation:
            return Evaluation(loss(self._logits(net, batch, points)))

        radii = torch.zeros_like(batch.images[:, :1, :1, :1]) + self.reach * eps
        runs, rule = (
            Runs.starting(batch.images, radii, start.clamp(0, 1)),
            Fixed(self.steps, step_size),
        )
        return last_iterate(runs, objective, find_threat(self.norm), rule).points

    def draws_on_host(self, net: Network, split_across_paths: bool) -> bool:
        """Whether Python picks the path of each step, which a CUDA graph would then repeat."""
        return net.has_tail and (self.as_published or not split_across_paths)

    def _logits(self, net: Network, batch: Batch, points: Tensor) -> Tensor:
        """Return the logits of the paths that a step attacks."""
        if self.draws_on_host(net, batch.split_across_paths):
            return batch.logits(
                net, points, [batch.paths[int(torch.randint(len(batch.paths), ()))]]
            )
        # Paths without a tail cost no more than one, so all are run.
        logits = batch.logits(net, points)
        if not self.as_published:
            return logits
        return logits.index_select(0, torch.randint(len(logits), (1,), device=logits.device))


def usual_step(eps: float, steps: int) -> float:
    """Return Madry et al.'s quarter of the radius, or more where the steps are few."""
    return eps * max(1 / 4, 1.75 / steps)


def divergence(clean: Tensor, near: Tensor) -> Tensor:
    """Return [batch]: KL(softmax(clean) || softmax(near)), as a mean over paths."""
    ours, theirs = torch.broadcast_tensors(clean.log_softmax(-1), near.log_softmax(-1))
    return functional.kl_div(theirs, ours, reduction="none", log_target=True).sum(-1).mean(0)


@contextmanager
def evaluating(net: Network, wanted: bool = True) -> Iterator[None]:
    """Take a network that is in training into evaluation mode for a while."""
    if wanted:
        net.eval()
    yield
    if wanted:
        net.train()
