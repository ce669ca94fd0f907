"""The threat model: a ball around each image, cut to 0 to 1. All norm branches are here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.draws import Draws
from ompcli.specs import Norm

_PIXELS = (1, 2, 3)
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Linf:
    eps: float

    def per_pixel(self, images: Tensor) -> float:
        """Return the change of a typical pixel at the edge of the ball."""
        return self.eps

    def project(self, points: Tensor, clean: Tensor) -> Tensor:
        return points.clamp(clean - self.eps, clean + self.eps).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the steepest step of unit norm."""
        return gradient.sign()

    def random_point(self, clean: Tensor, draws: Draws, stage: str) -> Tensor:
        noise = 2 * draws.uniform(stage, *clean.shape[1:]) - 1
        return self.project(clean + self.eps * noise, clean)

    def distance(self, points: Tensor, clean: Tensor) -> Tensor:
        return (points - clean).abs().amax(_PIXELS)


@dataclass(frozen=True)
class L2:
    eps: float

    def per_pixel(self, images: Tensor) -> float:
        return self.eps / images[0].numel() ** 0.5

    def project(self, points: Tensor, clean: Tensor) -> Tensor:
        # The nearest point is clip(clean + t * delta) for the largest t <= 1 that fits the ball.
        # Each round gives the free pixels what the clipped ones leave, and t only rises.
        delta = points - clean
        room = torch.where(delta > 0, 1 - clean, clean)
        clipped = torch.zeros_like(delta, dtype=torch.bool)
        for _ in range(5):
            spent = (room * clipped).square().sum(_PIXELS, keepdim=True)
            free = (delta * ~clipped).square().sum(_PIXELS, keepdim=True)
            scale = ((self.eps**2 - spent).clamp_min(0) / free.clamp_min(_TINY)).sqrt().clamp_max(1)
            clipped |= scale * delta.abs() > room
        return (clean + torch.where(clipped, delta.sign() * room, scale * delta)).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor) -> Tensor:
        # A pixel already at 0 or 1 cannot move, so the others alone make up the step's length.
        unit = _unit(gradient)
        blocked = torch.where(unit > 0, points >= 1, points <= 0)
        return unit / _length(unit.masked_fill(blocked, 0)).clamp_min(1e-2)

    def random_point(self, clean: Tensor, draws: Draws, stage: str) -> Tensor:
        length = self.eps * draws.uniform(f"{stage} length", 1, 1, 1)
        return self.project(clean + length * _unit(draws.normal(stage, *clean.shape[1:])), clean)

    def distance(self, points: Tensor, clean: Tensor) -> Tensor:
        return (points - clean).square().sum(_PIXELS).sqrt()


Threat = Linf | L2


def threat_model(norm: Norm, eps: float) -> Threat:
    return Linf(eps) if norm == "linf" else L2(eps)


def _unit(vectors: Tensor) -> Tensor:
    # Scale first: the squares of a very small gradient underflow to a norm of 0.
    vectors = vectors / vectors.abs().amax(_PIXELS, keepdim=True).clamp_min(_TINY)
    return vectors / _length(vectors).clamp_min(_TINY)


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(_PIXELS, keepdim=True).sqrt()
