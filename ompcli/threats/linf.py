"""Linf: no pixel changes by more than the radius."""

import torch
from torch import Tensor

from ompcli.core.draws import Randomness
from ompcli.threats.base import PIXELS, Threat, random_signs, random_square, shifted


class Linf(Threat):
    usual_radius = 8 / 255
    bounds_each_pixel = True

    def norm(self, change: Tensor) -> Tensor:
        return change.abs().amax(PIXELS, keepdim=True)

    def project(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        return points.clamp(clean - eps, clean + eps).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor, eps: Tensor) -> Tensor:
        return gradient.sign()

    def random_change(self, clean: Tensor, draws: Randomness, key: str) -> Tensor:
        return 2 * draws.uniform(key, *clean.shape[1:]) - 1

    def to_8_bits(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        levels = (255 * eps + 1e-4).floor()
        return shifted(clean, (255 * (points - clean)).round().clamp(-levels, levels))

    def square_start(self, clean: Tensor, eps: Tensor, draws: Randomness) -> Tensor:
        """Vertical stripes."""
        return eps * random_signs(draws.uniform("pattern", clean.shape[1], 1, clean.shape[3]))

    def square_proposal(self, change: Tensor, eps: Tensor, side: int, uniform: Tensor) -> Tensor:
        inside, _, _ = random_square(change, side, uniform[:, :2])
        mask, signs = inside.float(), random_signs(uniform[:, 5:, None, None])
        # A square that is already this colour would waste the query, and gets the opposite one.
        same = ((change * signs).clamp_max_(0) * mask).sum(PIXELS, keepdim=True) == 0
        return change.lerp(eps * torch.where(same, -signs, signs), mask)
