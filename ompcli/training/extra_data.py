"""--extra-data: more images, often generated ones, that take a share of every batch."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig
from ompcli.data import load_split
from ompcli.data.split import Split
from ompcli.data.spool import CHUNK


def load_extra(data: str, config: ModelConfig, held_out: list[Split]) -> Split:
    """Return the images of a set's training part, less any copy of a validation or test image."""
    try:
        extra = load_split(data, "train", model=config, whole=True)
    except InputError as error:
        raise InputError(f"--extra-data: {error}") from None
    barred = {digest for split in held_out for digest in _pixel_digests(split)}
    kept = torch.tensor([digest not in barred for digest in _pixel_digests(extra)])
    if not kept.any():
        raise InputError(f"--extra-data {extra.name} has only test or validation images")
    if kept.all():
        return extra
    why = {"are also test or validation images": int((~kept).sum())}
    return replace(extra[kept], left_out={**extra.left_out, **why})


def _pixel_digests(split: Split) -> Iterator[bytes]:
    """Yield a hash of each image's pixels, at 8 bits: a copy may be stored in another type."""
    for chunk in split.chunks(1 + CHUNK // math.prod(split.shape)):
        for image in (255 * chunk.images()).round().byte().contiguous().numpy():
            yield hashlib.sha256(image.data).digest()
