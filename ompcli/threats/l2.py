"""L2: the Euclidean length of the change is at most the radius."""

import torch
from torch import Tensor

from ompcli.core.draws import Randomness
from ompcli.threats.base import PIXELS, TINY, Threat, random_signs, random_square, room


class L2(Threat):
    usual_radius = 0.5

    def norm(self, change: Tensor) -> Tensor:
        return _length(change)

    def project(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        # The nearest point is clip(clean + t * change) for the largest t <= 1 that fits the ball.
        # Each round gives the free pixels the length that the clipped ones leave, so t only rises.
        change = points - clean
        size, space = change.abs(), room(clean, change)
        scale = (eps / _length(change).clamp_min(TINY)).clamp_max(1)
        for _ in range(4):
            clipped = (scale * size).gt_(space)
            left = (eps.square() - _length(space * clipped).square()).clamp_min(0).sqrt()
            free = _length(size.addcmul(size, clipped, value=-1))
            scale = (left / free.clamp_min(TINY)).clamp_max(1).maximum(scale)
        return clean.addcmul(scale, change).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor, eps: Tensor) -> Tensor:
        # A pixel already at 0 or 1 cannot move, so the others alone make up the step's length.
        unit = _unit(gradient)
        return unit / _length(unit * room(points, unit).gt_(0)).clamp_min(1e-2)

    def random_change(self, clean: Tensor, draws: Randomness, key: str) -> Tensor:
        return draws.uniform(f"{key} length", 1, 1, 1) * _unit(draws.normal(key, *clean.shape[1:]))

    def square_start(self, clean: Tensor, eps: Tensor, draws: Randomness) -> Tensor:
        """A grid of bumps."""
        channels, height, width = clean.shape[1:]
        side = max(2, min(height, width) // 5)
        down, across = (torch.arange(n, device=clean.device) for n in (height, width))
        uniform = draws.uniform("pattern", channels, height // side + 1, width // side + 1)
        tiles = random_signs(uniform)[:, :, down // side][:, :, :, across // side]
        return eps * _unit(tiles * _bump(down[:, None] % side, across % side, side))

    def square_proposal(self, change: Tensor, eps: Tensor, side: int, uniform: Tensor) -> Tensor:
        """Move the length that two squares hold into a bump on the first."""
        side = max(2, side)
        inside, down, across = random_square(change, side, uniform[:, :2])
        both = inside | random_square(change, side, uniform[:, 2:4])[0]
        turned = uniform[:, 4, None, None, None] < 0.5
        bump = torch.where(turned, _bump(across, down, side), _bump(down, across, side)) * inside
        plane = (2, 3)
        pattern = _unit(bump * random_signs(uniform[:, 5:, None, None]), plane)
        pattern = _unit(pattern + _unit(change * inside, plane), plane)
        unused = (eps.square() - _length(change).square()).clamp_min(0) / change.shape[1]
        length = (_length(change * both, plane).square() + unused).sqrt()
        return change * ~both + length * pattern


def _unit(vectors: Tensor, over: tuple[int, ...] = PIXELS) -> Tensor:
    # Scale first: the squares of a very small gradient underflow to a norm of 0.
    vectors = vectors / vectors.abs().amax(over, keepdim=True).clamp_min(TINY)
    return vectors / _length(vectors, over).clamp_min(TINY)


def _length(vectors: Tensor, over: tuple[int, ...] = PIXELS) -> Tensor:
    return vectors.square().sum(over, keepdim=True).sqrt()


def _bump(down: Tensor, across: Tensor, side: int) -> Tensor:
    """Return a peak in the upper half of a square, and a pit in the lower."""
    upper = 2 * down < side
    centre = torch.where(upper, side / 4, 3 * side / 4)
    distance = torch.maximum((down + 0.5 - centre).abs(), (across + 0.5 - side / 2).abs())
    return torch.where(upper, 1.0, -1.0) / (1 + distance)
