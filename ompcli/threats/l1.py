"""L1: the changes of all pixels add up to at most the radius (Croce and Hein, 2021)."""

import torch
from torch import Tensor

from ompcli.core.draws import Randomness
from ompcli.threats.base import PIXELS, TINY, Threat, random_signs, random_square, room

_BISECTIONS = 12
_STRIDE = 3.0


class L1(Threat):
    usual_radius = 12.0

    def norm(self, change: Tensor) -> Tensor:
        return change.abs().sum(PIXELS, keepdim=True)

    def project(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        # Each pixel keeps clamp(|change| - t, 0, its room), for the least t >= 0 that fits the
        # ball. Bisection brackets t, and the sum is almost linear in t between the two ends.
        change = points - clean
        size, space = change.abs(), room(clean, change)

        def kept(threshold: Tensor) -> Tensor:
            return (size - threshold).clamp_min_(0).clamp_max_(space)

        low, high = torch.zeros_like(eps), size.amax(PIXELS, keepdim=True)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = kept(middle).sum(PIXELS, keepdim=True) <= eps
            low, high = torch.where(fits, low, middle), torch.where(fits, middle, high)
        inner, outer = kept(high), kept(low)
        # Adding a change to a pixel rounds it by up to 2^-25, which over many pixels adds up.
        budget = eps - 2**-25 * outer.sign().sum(PIXELS, keepdim=True)
        share = (budget - self.norm(inner)) / self.norm(outer - inner).clamp_min(TINY)
        return clean.addcmul(change.sign(), inner.lerp_(outer, share.clamp(0, 1))).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor, eps: Tensor) -> Tensor:
        """The gradient itself: the projection makes the change sparse.

        A step of the radius moves the steepest pixel that has room three times across its range.
        """
        steepest = (gradient * room(points, gradient).gt_(0)).abs().amax(PIXELS, keepdim=True)
        relative = (gradient / steepest.clamp_min(TINY)).clamp(-4, 4)
        return _STRIDE * relative / eps.clamp_min(1)

    def linear_optimum(self, gradient: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Fill the steepest pixels up to 0 or 1, until the radius is spent."""
        order = gradient.abs().flatten(1).argsort(1, descending=True)
        space = room(clean, gradient).flatten(1).gather(1, order)
        spent = (eps.flatten(1) - (space.cumsum(1) - space)).clamp_min(0).minimum(space)
        change = spent.scatter(1, order, spent).view(clean.shape) * gradient.sign()
        return self.project(clean + change, clean, eps)

    def random_change(self, clean: Tensor, draws: Randomness, key: str) -> Tensor:
        sparse = draws.normal(key, *clean.shape[1:]) ** 9
        return sparse / self.norm(sparse)

    def square_start(self, clean: Tensor, eps: Tensor, draws: Randomness) -> Tensor:
        return eps * self.random_change(clean, draws, "pattern")

    def square_proposal(self, change: Tensor, eps: Tensor, side: int, uniform: Tensor) -> Tensor:
        """Add a small square. The projection takes its length from the rest of the change."""
        side = max(1, side // 4)
        inside, _, _ = random_square(change, side, uniform[:, :2])
        height = uniform[:, 4, None, None, None] * eps / (side**2 * change.shape[1])
        return change + inside * height * random_signs(uniform[:, 5:, None, None])
