"""The threat model: a ball around each image, cut to 0 to 1. All norm branches are here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.core.draws import Draws
from ompcli.core.specs import Norm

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

    def to_8_bits(self, points: Tensor, clean: Tensor) -> Tensor:
        """Return a near point in the ball that an 8-bit file holds. `clean` must be such a one."""
        levels = int(255 * self.eps + 1e-4)
        return _shifted(clean, (255 * (points - clean)).round().clamp(-levels, levels))

    def first_pattern(self, clean: Tensor, draws: Draws) -> Tensor:
        """Return the change that Square starts from: vertical stripes."""
        stripes = _signs(draws.uniform("pattern", clean.shape[1], 1, clean.shape[3]))
        return (self.eps * stripes).expand_as(clean).clone()

    def repaint(self, change: Tensor, side: int, uniform: Tensor) -> Tensor:
        """Return Square's next proposal, for [images, 5 + channels] draws."""
        inside, _, _ = _square(change, side, uniform[:, :2])
        return torch.where(inside, self.eps * _signs(uniform[:, 5:, None, None]), change)


@dataclass(frozen=True)
class L2:
    eps: float

    def per_pixel(self, images: Tensor) -> float:
        return self.eps / images[0].numel() ** 0.5

    def project(self, points: Tensor, clean: Tensor) -> Tensor:
        # The nearest point is clip(clean + t * delta) for the largest t <= 1 that fits the ball.
        # Each round gives the free pixels what the clipped ones leave, and t only rises.
        delta = points - clean
        size, room = delta.abs(), _room(clean, delta)
        scale = (self.eps / _length(delta).clamp_min(_TINY)).clamp_max(1)
        for _ in range(4):
            clipped = (scale * size).gt_(room)
            left = (self.eps**2 - _length(room * clipped).square()).clamp_min(0).sqrt()
            free = _length(size.addcmul(size, clipped, value=-1))
            scale = (left / free.clamp_min(_TINY)).clamp_max(1).maximum(scale)
        return clean.addcmul(scale, delta).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor) -> Tensor:
        # A pixel already at 0 or 1 cannot move, so the others alone make up the step's length.
        unit = _unit(gradient)
        return unit / _length(unit * _room(points, unit).gt_(0)).clamp_min(1e-2)

    def random_point(self, clean: Tensor, draws: Draws, stage: str) -> Tensor:
        length = self.eps * draws.uniform(f"{stage} length", 1, 1, 1)
        return self.project(clean + length * _unit(draws.normal(stage, *clean.shape[1:])), clean)

    def distance(self, points: Tensor, clean: Tensor) -> Tensor:
        return (points - clean).square().sum(_PIXELS).sqrt()

    def to_8_bits(self, points: Tensor, clean: Tensor) -> Tensor:
        levels = 255 * (points - clean)
        # Rounding towards the image always fits. The nearest rounding that does too is taken.
        rounded = (levels + 1e-3 * levels.sign()).trunc()
        for lift in (0.1, 0.2, 0.3, 0.4, 0.5):
            nearer = (levels + lift * levels.sign()).trunc()
            rounded = torch.where(_length(nearer) <= 255 * self.eps, nearer, rounded)
        return _shifted(clean, rounded)

    def first_pattern(self, clean: Tensor, draws: Draws) -> Tensor:
        """Return the change that Square starts from: a grid of bumps."""
        channels, height, width = clean.shape[1:]
        side = max(2, min(height, width) // 5)
        down, across = (torch.arange(n, device=clean.device) for n in (height, width))
        signs = _signs(draws.uniform("pattern", channels, height // side + 1, width // side + 1))
        tiles = signs[:, :, down // side][:, :, :, across // side]
        return self.eps * _unit(tiles * _bump(down[:, None] % side, across % side, side))

    def repaint(self, change: Tensor, side: int, uniform: Tensor) -> Tensor:
        """Move the length that two squares hold into a bump on the first."""
        side = max(2, side)
        inside, down, across = _square(change, side, uniform[:, :2])
        both = inside | _square(change, side, uniform[:, 2:4])[0]
        turned = uniform[:, 4, None, None, None] < 0.5
        bump = torch.where(turned, _bump(across, down, side), _bump(down, across, side)) * inside
        plane = (2, 3)
        pattern = _unit(bump * _signs(uniform[:, 5:, None, None]), plane)
        pattern = _unit(pattern + _unit(change * inside, plane), plane)
        unused = (self.eps**2 - _length(change).square()).clamp_min(0) / change.shape[1]
        length = (_length(change * both, plane).square() + unused).sqrt()
        return change * ~both + length * pattern


Threat = Linf | L2


def threat_model(norm: Norm, eps: float) -> Threat:
    return Linf(eps) if norm == "linf" else L2(eps)


def _room(images: Tensor, change: Tensor) -> Tensor:
    """Return how far each pixel can go the way of the change. Masks of floats are the quickest."""
    return change.clone().gt_(0).sub_(images).abs_()


def _unit(vectors: Tensor, over: tuple[int, ...] = _PIXELS) -> Tensor:
    # Scale first: the squares of a very small gradient underflow to a norm of 0.
    vectors = vectors / vectors.abs().amax(over, keepdim=True).clamp_min(_TINY)
    return vectors / _length(vectors, over).clamp_min(_TINY)


def _length(vectors: Tensor, over: tuple[int, ...] = _PIXELS) -> Tensor:
    return vectors.square().sum(over, keepdim=True).sqrt()


def _shifted(clean: Tensor, levels: Tensor) -> Tensor:
    return ((255 * clean).round() + levels).clamp(0, 255) / 255


def _signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, -1.0, 1.0)


def _square(images: Tensor, side: int, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of one random square per image, and each pixel's row and column in it."""
    down, across = (
        torch.arange(size, device=images.device)
        - (uniform[:, axis, None] * (size - side + 1)).long()
        for axis, size in enumerate(images.shape[2:])
    )
    down, across = down[:, None, :, None], across[:, None, None, :]
    return (down >= 0) & (down < side) & (across >= 0) & (across < side), down, across


def _bump(down: Tensor, across: Tensor, side: int) -> Tensor:
    """Return a peak in the upper half of a square, and a pit in the lower."""
    upper = 2 * down < side
    centre = torch.where(upper, side / 4, 3 * side / 4)
    distance = torch.maximum((down + 0.5 - centre).abs(), (across + 0.5 - side / 2).abs())
    return torch.where(upper, 1.0, -1.0) / (1 + distance)
