"""Brings photos and arrays to a model's size, in the crop modes that timm has."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from ompcli.core.specs import Preprocessing
from ompcli.data.spool import CHUNK

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights of red, green and blue in grey, as Pillow has them."""


def fit_photo(
    photo: Image.Image, inputs: Preprocessing, border: float | tuple[int, ...]
) -> Image.Image:
    size, method = (inputs.width, inputs.height), Image.Resampling[inputs.interpolation.upper()]
    if photo.size == size and inputs.crop == 1:
        return photo
    if inputs.crop_mode == "center" and not inputs.resize_first:
        return ImageOps.fit(photo, size, method, (1 - inputs.crop) / 2)
    height, width = _resized_size(photo.height, photo.width, inputs)
    fitted = Image.new(photo.mode, size, border)
    corner = (_offset(width, inputs.width), _offset(height, inputs.height))
    if inputs.crop_rounds_down:
        corner = (-((width - inputs.width) // 2), -((height - inputs.height) // 2))
    fitted.paste(photo.resize((width, height), method), corner)
    return fitted


def fit_channels(pixels: Tensor, channels: int) -> Tensor:
    """Return grey images in colour, or colour images in grey, as a model takes them."""
    if pixels.shape[1] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(1, 3, 1, 1)
    if (pixels == pixels[:, :1]).all():
        return pixels[:, :1]
    grey = torch.einsum("nchw,c->nhw", pixels.float(), torch.from_numpy(LUMA))[:, None]
    return grey.clamp(0, 1) if pixels.is_floating_point() else grey.round().byte()


def fit_arrays(chunks: Iterable[Tensor], inputs: Preprocessing) -> Iterator[Tensor]:
    """Yield the chunks at the model's size. Those that have it already are left as they are."""
    size = (inputs.height, inputs.width)
    for chunk in chunks:
        if chunk.shape[2:] == size:
            yield chunk
            continue
        for piece in chunk.split(max(1, CHUNK // (chunk.shape[1] * size[0] * size[1]))):
            if inputs.crop_mode == "center":
                yield _interpolated(_middle(piece, inputs), size, inputs)
            else:
                sides = _resized_size(piece.shape[2], piece.shape[3], inputs)
                yield _framed(_interpolated(piece, sides, inputs), inputs)


def _resized_size(height: int, width: int, inputs: Preprocessing) -> tuple[int, int]:
    """Return the size that an image has before its middle is cut out, rounded as timm does."""
    high, wide = (math.floor(side / inputs.crop) for side in (inputs.height, inputs.width))
    if inputs.crop_mode == "squash":
        return high, wide
    if inputs.crop_mode == "border":
        ratio = max(height / high, width / wide)
        return max(1, round(height / ratio)), max(1, round(width / ratio))
    if height * wide < width * high:
        return high, high * width // height
    return wide * height // width, wide


def _offset(side: int, wanted: int) -> int:
    """Return where a centred image begins in its frame."""
    return (wanted - side) // 2 if side < wanted else -round((side - wanted) / 2)


def _middle(images: Tensor, inputs: Preprocessing) -> Tensor:
    scale = inputs.crop * min(images.shape[2] / inputs.height, images.shape[3] / inputs.width)
    for axis, side in ((2, inputs.height), (3, inputs.width)):
        kept = max(1, round(scale * side))
        images = images.narrow(axis, (images.shape[axis] - kept) // 2, kept)
    return images


def _interpolated(images: Tensor, size: tuple[int, int], inputs: Preprocessing) -> Tensor:
    if inputs.interpolation == "nearest":
        return functional.interpolate(images, size, mode="nearest-exact")
    mode = inputs.interpolation.replace("lanczos", "bicubic")
    resized = functional.interpolate(images, size, mode=mode, antialias=True)
    return resized.clamp(0, 1) if resized.is_floating_point() else resized


def _framed(images: Tensor, inputs: Preprocessing) -> Tensor:
    """Crop the images to the model's size, or pad them to it with the border's colour."""
    height, width = images.shape[2:]
    top, left = _offset(height, inputs.height), _offset(width, inputs.width)
    margins = (left, inputs.width - width - left, top, inputs.height - height - top)
    colours = [v if images.is_floating_point() else round(255 * v) for v in inputs.border]
    bands = zip(images.split(1, 1), colours, strict=False)
    return torch.cat([functional.pad(band, margins, value=colour) for band, colour in bands], 1)
