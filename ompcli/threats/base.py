"""What a threat model must say, and the geometry that several of them share."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ompcli.core.draws import Randomness

PIXELS = (1, 2, 3)
TINY = torch.finfo(torch.float32).tiny


class Threat(Protocol):
    """The ball of a norm around each image, intersected with the range 0 to 1.

    Images are [N, C, H, W]. Each has its own radius, so `eps` is [N, 1, 1, 1], as is every value
    that is returned per image. No method waits for the device.
    """

    usual_radius: ClassVar[float]
    """The literature's for CIFAR-10."""
    bounds_each_pixel: ClassVar[bool] = False
    """Whether a radius of 1 already covers every image."""

    def norm(self, change: Tensor) -> Tensor: ...

    def project(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Return the allowed point that is nearest to each of `points`."""

    def direction(self, gradient: Tensor, points: Tensor, eps: Tensor) -> Tensor:
        """Return the direction of ascent, to be multiplied by a step size in units of the norm."""

    def random_change(self, clean: Tensor, draws: Randomness, key: str) -> Tensor:
        """Return a random change in the ball of radius 1."""

    def square_start(self, clean: Tensor, eps: Tensor, draws: Randomness) -> Tensor:
        """Return the change that the Square attack starts from."""

    def square_proposal(self, change: Tensor, eps: Tensor, side: int, uniform: Tensor) -> Tensor:
        """Return the change with one square drawn anew, from [N, 5 + C] uniform draws."""

    def per_pixel(self, images: Tensor, eps: Tensor) -> Tensor:
        """Return how far each pixel moves if the radius is spread evenly over all."""
        return eps / self.norm(torch.ones_like(images[:1]))

    def linear_optimum(self, gradient: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Return the allowed point with the largest inner product with the gradient: FGSM's."""
        return self.project(clean + eps * self.direction(gradient, clean, eps), clean, eps)

    def random_point(self, clean: Tensor, eps: Tensor, draws: Randomness, key: str) -> Tensor:
        return self.project(clean + eps * self.random_change(clean, draws, key), clean, eps)

    def to_8_bits(self, points: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Return a near allowed point that an 8-bit file can hold. `clean` must be such a one."""
        levels = 255 * (points - clean)
        # Rounding towards the image always fits. The nearest rounding that does too is taken.
        rounded = (levels + 1e-3 * levels.sign()).trunc()
        for lift in (0.1, 0.2, 0.3, 0.4, 0.5):
            nearer = (levels + lift * levels.sign()).trunc()
            rounded = torch.where(self.norm(nearer) <= 255 * eps, nearer, rounded)
        return shifted(clean, rounded)


def shifted(clean: Tensor, levels: Tensor) -> Tensor:
    """Return 8-bit images, moved by whole grey levels."""
    return ((255 * clean).round() + levels).clamp(0, 255) / 255


def room(images: Tensor, change: Tensor) -> Tensor:
    """Return how far each pixel can move with the sign of its change before it leaves 0 to 1."""
    return change.clone().gt_(0).sub_(images).abs_()  # A mask of floats is the quickest.


def random_signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, -1.0, 1.0)


def random_square(images: Tensor, side: int, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of one square per image, and each pixel's row and column from its corner."""
    down, across = (
        torch.arange(size, device=images.device)
        - (uniform[:, axis, None] * (size - side + 1)).long()
        for axis, size in enumerate(images.shape[2:])
    )
    down, across = down[:, None, :, None], across[:, None, None, :]
    return ((down >= 0) & (down < side)) & ((across >= 0) & (across < side)), down, across
