"""Augmentation of a whole batch, on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.core.specs import Augmentation


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop each image back at a random offset, and mirror half of them."""
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, (padding,) * 4).permute(0, 2, 3, 1)
    image = torch.arange(count, device=device)[:, None, None]
    return padded[image, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def change_colour_or_shape(images: Tensor) -> Tensor:
    """Give each image one change, of a random size: the middle layer of IDBH (Li and Spratling).

    Hue is never changed, since it may be what tells the classes apart.
    """
    count = len(images)
    kind = torch.randint(6, (count, 1, 1, 1), device=images.device)
    size = 2 * torch.rand(count, 1, 1, 1, device=images.device) - 1

    def factor(number: int, most: float) -> Tensor:
        return torch.where(kind == number, most**size, 1.0)

    grey = images.mean(1, keepdim=True)
    blurred = functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = blurred.lerp(images, factor(0, 2.0))  # sharpness
    images = grey.lerp(images, factor(1, 2.5))  # saturation
    images = grey.mean((2, 3), keepdim=True).lerp(images, factor(2, 1.8))  # contrast
    images = (images * factor(3, 1.7)).clamp(0, 1)  # brightness

    angle = torch.where(kind == 4, math.radians(20) * size, 0.0).flatten()
    shear = torch.where(kind == 5, 0.2 * size, 0.0).flatten()
    aspect, zero = images.shape[2] / images.shape[3], torch.zeros_like(angle)
    across = [angle.cos(), (shear - angle.sin()) * aspect, zero]
    down = [angle.sin() / aspect, angle.cos(), zero]
    matrices = torch.stack(across + down, 1).view(count, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, mode="nearest", align_corners=False)


def erase(images: Tensor) -> Tensor:
    """Random erasing (Zhong et al., 2020): blacken up to a third of every second image."""
    count, _, height, width = images.shape
    chosen, area, shape, top, left = torch.rand(5, count, 1, 1, 1, device=images.device)
    side, stretch = (0.02 + 0.31 * area).sqrt(), 3.3 ** (shape - 0.5)

    def within(pixels: int, extent: Tensor, start: Tensor) -> Tensor:
        extent = extent.clamp_max(1)
        places = (torch.arange(pixels, device=images.device) + 0.5) / pixels - start * (1 - extent)
        return (places >= 0) & (places < extent)

    box = within(height, side * stretch, top).mT & within(width, side / stretch, left)
    return images.masked_fill(box & (chosen < 0.5), 0)


def augment(images: Tensor, kind: Augmentation, padding: int) -> Tensor:
    if kind == "none":
        return images
    strong = kind.startswith("strong")
    if strong:
        images = change_colour_or_shape(images)
    images = crop_and_flip(images, padding, flip=kind.endswith("flip"))
    return erase(images) if strong else images
