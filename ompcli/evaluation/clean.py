"""Going through a split in pools of bounded size, and accuracy without an attack."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ompcli.attacks.pgd import logits_and_slope
from ompcli.core import distributed
from ompcli.core.devices import batch_size_for
from ompcli.core.draws import Draws, own_stream
from ompcli.core.progress import Advance, Progress, silent
from ompcli.core.specs import DRAWS, AttackSpec, Loss
from ompcli.data.split import Split
from ompcli.evaluation.scores import accuracy
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Selection

_POOL_BATCHES = 16
"""Batches attacked together: enough to refill as images fall."""
_POOL_VALUES = 2**25
"""Bounds the memory: the audit holds a few dozen copies of a pool. A small GPU gets fewer."""


def pools(target: AttackedModel, split: Split) -> Iterator[tuple[slice, Split]]:
    """Yield the rows of each pool, and this rank's share of it on the target's device."""
    usual = target.batch_size or batch_size_for(target.device, split.shape)
    # A narrow network's larger batch must not enlarge the pool, whose memory is the images'.
    batches = _POOL_BATCHES * min(usual, AttackedModel.batch_for(target, split.pixels.shape))
    values = _POOL_VALUES
    if target.device.type == "cuda":
        memory = torch.cuda.get_device_properties(target.device).total_memory
        values = min(distributed.gather(min(values, memory // 2048)))
    size = distributed.count() * max(1, min(batches, values // math.prod(split.shape)))
    for start in range(0, len(split), size):
        rows = slice(start, min(start + size, len(split)))
        yield rows, split[rows][distributed.share(rows.stop - start)].to(target.device)


def chances(
    target: AttackedModel, pool: Split, images: Tensor, logits: Tensor, seed: int, draws: int
) -> Tensor:
    """Return `AttackedModel.chances` on the CPU."""
    with own_stream(target.device, seed, 1, int(pool.index[0])):
        return target.chances(images, logits, pool.labels, Draws(seed, pool.index), draws).cpu()


class CleanPool:
    """What every attack on a pool needs of its clean images, computed once."""

    def __init__(self, selection: Selection, pool: Split, seed: int) -> None:
        self._whole, self._aims = selection.whole.target, [aim.target for aim in selection.aims]
        self._pool, self._seed = pool, seed
        self._logits: dict[AttackedModel, Tensor] = {}
        self._chances: dict[tuple[AttackedModel, int], Tensor] = {}
        self._slopes: dict[tuple[AttackedModel, Loss], Tensor] = {}

    def slope(self, target: AttackedModel, spec: AttackSpec) -> Tensor | None:
        """Return the gradient of the attack's first step, unless that involves a random draw."""
        drawn = target.is_random or (target.is_noisy and spec.gradient_draws > 0)
        if drawn or not spec.starts_at_image:
            return None
        if (key := (target, spec.loss)) not in self._slopes:
            images, labels = self._pool.images(), self._pool.labels
            logits, self._slopes[key] = logits_and_slope(target, images, labels, spec.loss)
            self._logits.setdefault(target, logits)
        return self._slopes[key]

    def logits(self, target: AttackedModel) -> Tensor:
        if target not in self._logits:
            # The paths' logits come from one pass through the stem.
            source = self._whole if target in self._aims else target
            with own_stream(target.device, self._seed, 3, int(self._pool.index[0])):
                logits = self._logits[source] = source.logits(self._pool.images())
            if source is self._whole:
                self._logits |= zip(self._aims, logits.chunk(len(self._aims)), strict=True)
        return self._logits[target]

    def chances(self, target: AttackedModel, draws: int) -> Tensor:
        if (target, draws) not in self._chances:
            pool, logits = self._pool, self.logits(target)
            self._chances[target, draws] = chances(
                target, pool, pool.images(), logits, self._seed, draws
            )
        return self._chances[target, draws]


def clean_logits(target: AttackedModel, split: Split, progress: Progress = silent) -> Tensor:
    """Return [members, images, classes] on the CPU."""
    parts = []
    for rows, pool in pools(target, split):
        progress(Advance("clean images", rows.start, len(split)))
        parts.append(target.logits(pool.images()).cpu())
    return torch.cat(parts, 1)


def clean_accuracies(
    target: AttackedModel,
    split: Split,
    seed: int = 0,
    progress: Progress = silent,
    draws: int = DRAWS,
) -> list[float]:
    """Return each member's accuracy."""
    parts = []
    for rows, pool in pools(target, split):
        progress(Advance("clean images", rows.start, len(split)))
        own = None
        if len(pool):
            images = pool.images()
            own = chances(target, pool, images, AttackedModel.logits(target, images), seed, draws)
        parts += [part for part in distributed.gather(own) if part is not None]
    return [accuracy(member) for member in torch.cat(parts, 1)]
