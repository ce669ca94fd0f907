"""Going through a split in chunks of bounded size, and accuracy without an attack."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ompcli.attacks.problem import Problem
from ompcli.attacks.step import Runs
from ompcli.core import distributed
from ompcli.core.devices import batch_size_for
from ompcli.core.draws import Draws, own_stream
from ompcli.core.progress import Advance, Progress, silent
from ompcli.core.specs import DRAWS, AttackSpec, Loss
from ompcli.data.split import Split
from ompcli.evaluation.scores import accuracy
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Selection

_CHUNK_BATCHES = 16
"""Batches attacked together: enough to refill as images fall."""
_CHUNK_VALUES = 2**25
"""Bounds the memory: the audit holds a few dozen copies of a chunk. A small GPU gets fewer."""


def chunks(model: AttackedModel, split: Split) -> Iterator[tuple[slice, Split]]:
    """Yield the rows of each chunk, and this rank's share of it on the model's device."""
    usual = model.batch_size or batch_size_for(model.device, split.shape)
    # A narrow network's larger batch must not enlarge the chunk, whose memory is the images'.
    batches = _CHUNK_BATCHES * min(usual, AttackedModel.batch_for(model, split.pixels.shape))
    values = _CHUNK_VALUES
    if model.device.type == "cuda":
        memory = torch.cuda.get_device_properties(model.device).total_memory
        values = min(distributed.gather(min(values, memory // 2048)))
    size = distributed.count() * max(1, min(batches, values // math.prod(split.shape)))
    for start in range(0, len(split), size):
        rows = slice(start, min(start + size, len(split)))
        yield rows, split[rows][distributed.share(rows.stop - start)].to(model.device)


def chances(
    model: AttackedModel, chunk: Split, images: Tensor, logits: Tensor, seed: int, draws: int
) -> Tensor:
    """Return `AttackedModel.chances` on the CPU."""
    with own_stream(model.device, seed, 1, int(chunk.index[0])):
        return model.chances(images, logits, chunk.labels, Draws(seed, chunk.index), draws).cpu()


class CleanChunk:
    """What every attack on a chunk needs of its clean images, computed once."""

    def __init__(self, selection: Selection, chunk: Split, seed: int) -> None:
        self._whole, self._attacked = (
            selection.whole.model,
            [classifiers.model for classifiers in selection.attacked],
        )
        self._chunk, self._seed = chunk, seed
        self._logits: dict[AttackedModel, Tensor] = {}
        self._chances: dict[tuple[AttackedModel, int], Tensor] = {}
        self._gradients: dict[tuple[AttackedModel, Loss], Tensor] = {}

    def gradient(self, problem: Problem, spec: AttackSpec) -> Tensor | None:
        """Return the loss's gradient at the clean images, unless that involves a random draw.

        The same pass gives their logits.
        """
        model, logits = problem.model, []
        if model.is_random or model.batch_dependent or (model.is_noisy and spec.gradient_draws):
            return None

        def loss(images: Tensor, runs: Runs, bfloat16: bool) -> tuple[Tensor, Tensor, None]:
            logits.append(model.forward(images))
            labels = problem.labels[runs.row]
            return (
                logits[-1],
                problem.criterion.loss(spec.loss, logits[-1], labels, runs.sharpness),
                None,
            )

        if (key := (model, spec.loss)) not in self._gradients:
            self._gradients[key] = replace(problem, eight_bit=False).gradient(problem.clean, loss)
            self._logits.setdefault(model, torch.cat(logits, 1).detach())
        return self._gradients[key]

    def logits(self, model: AttackedModel) -> Tensor:
        if model not in self._logits:
            # The paths' logits come from one pass through the stem.
            source = self._whole if model in self._attacked else model
            with own_stream(model.device, self._seed, 3, int(self._chunk.index[0])):
                logits = self._logits[source] = source.logits(self._chunk.images())
            if source is self._whole:
                self._logits |= zip(self._attacked, logits.chunk(len(self._attacked)), strict=True)
        return self._logits[model]

    def chances(self, model: AttackedModel, draws: int) -> Tensor:
        if (model, draws) not in self._chances:
            chunk, logits = self._chunk, self.logits(model)
            self._chances[model, draws] = chances(
                model, chunk, chunk.images(), logits, self._seed, draws
            )
        return self._chances[model, draws]


def clean_logits(model: AttackedModel, split: Split, progress: Progress = silent) -> Tensor:
    """Return [members, images, classes] on the CPU."""
    parts = []
    for rows, chunk in chunks(model, split):
        progress(Advance("clean images", rows.start, len(split)))
        parts.append(model.logits(chunk.images()).cpu())
    return torch.cat(parts, 1)


def clean_accuracies(
    model: AttackedModel,
    split: Split,
    seed: int = 0,
    progress: Progress = silent,
    draws: int = DRAWS,
) -> list[float]:
    """Return each member's accuracy."""
    parts = []
    for rows, chunk in chunks(model, split):
        progress(Advance("clean images", rows.start, len(split)))
        own = None
        if len(chunk):
            images = chunk.images()
            own = chances(model, chunk, images, AttackedModel.logits(model, images), seed, draws)
        parts += [part for part in distributed.gather(own) if part is not None]
    return [accuracy(member) for member in torch.cat(parts, 1)]
