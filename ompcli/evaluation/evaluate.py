"""Runs attacks on a model's targets over a whole split, a pool of images at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ompcli.core import distributed
from ompcli.core.draws import own_stream
from ompcli.core.errors import OmpError
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.results import Row
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.data.spool import scratch_file
from ompcli.evaluation.attacker import Attacker
from ompcli.evaluation.clean import CleanPool, chances, pools
from ompcli.evaluation.resume import Unfinished
from ompcli.evaluation.tally import Tally
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Aim, Selection

Value = TypeVar("Value")
_MOST_SLOPES = 16
"""Each takes the memory of a pool."""


@dataclass(frozen=True)
class Outcome:
    """A row, and what it was computed from."""

    row: Row
    scores: Tensor
    """Each image's chance of a right answer under the attack."""
    images: Tensor | None = None
    """The adversarial images, if they were asked for. They lie on disk."""


def evaluate(
    name: str,
    selection: Selection,
    split: Split,
    specs: Sequence[AttackSpec],
    seed: int,
    *,
    scored: Mapping[str, Aim] | None = None,
    keep_images: bool = False,
    progress: Progress = silent,
) -> list[Outcome]:
    """Return an outcome for each attack and row, in that order.

    The rows are the attacked model's own, or in a transfer those of the `scored` models.
    """
    aims, whole = selection.aims, selection.whole.target
    # A slope comes with one aim's clean pass. Several aims share theirs, and gain only by reuse.
    reused = sum(spec.starts_at_image for spec in specs) > 1 and len(aims) <= _MOST_SLOPES
    job = _Job(name, selection, scored, seed, keep_images, len(aims) == 1 or reused, progress)
    attackers = [Attacker(spec, seed, aims[0].target, split) for spec in specs]
    parts: list[list[list[Tally]]] = [[[] for _ in aims] for _ in specs]
    kept = [[_on_disk(split) if keep_images else None for _ in aims] for _ in specs]
    unfinished = None
    for rows, pool in pools(whole, split):
        is_long = rows.stop < len(split) or len(specs) > 1
        if unfinished is None and is_long and any(spec.is_thorough for spec in specs):
            targets = [whole, *(aim.target for aim in (scored or {}).values())]
            settings = [spec.model_dump() for spec in specs]
            paths = [aim.paths for aim in aims]
            unfinished = Unfinished(targets, split, name, settings, paths, seed, keep_images)
        job.begin(pool)
        for number, attacker in enumerate(attackers):
            width = (rows.stop - rows.start) / len(specs)
            report = partial(job.report, rows.start + number * width, width, len(split))
            tallies = unfinished.recall(number, rows) if unfinished else None
            if tallies is None:
                tallies = job.attack(attacker, report)
                if unfinished and attacker.spec.is_thorough:
                    unfinished.keep(number, rows, tallies)
            elif rows.start == 0:
                progress(Note("Resuming an attack that was interrupted"))
            for tally, earlier, images in zip(tallies, parts[number], kept[number], strict=True):
                if images is not None and tally.images is not None:
                    images[rows], tally.images = tally.images, None
                earlier.append(tally)
    if unfinished:
        unfinished.finish()
    return [
        Outcome(row, scores, images)
        for spec, tallies, stores in zip(specs, parts, kept, strict=True)
        for aim, tally, images in zip(aims, map(Tally.joined, tallies), stores, strict=True)
        for model, scorer in job.scorers(aim).items()
        for row, scores in tally.rows(model, scorer, split, job.fields(spec, aim, tally))
    ]


@dataclass
class _Job:
    """The work on one pool after another."""

    name: str
    selection: Selection
    scored: Mapping[str, Aim] | None
    seed: int
    keep_images: bool
    keep_slopes: bool
    progress: Progress

    def scorers(self, aim: Aim) -> Mapping[str, Aim]:
        return self.scored or {self.name: aim}

    def begin(self, pool: Split) -> None:
        self._pool, self._clean = pool, CleanPool(self.selection, pool, self.seed)

    def report(self, start: float, width: float, total: int, share: float) -> None:
        self.progress(Advance("attacking", start + share * width, total))

    def attack(self, attacker: Attacker, report: Callable[[float], None]) -> list[Tally]:
        """Return a tally for each aim, over every rank's share of the pool."""
        aims, own = self.selection.aims, []
        for number, aim in enumerate(aims if len(self._pool) else []):
            report(number / len(aims))
            own.append(self._within_memory(partial(self._tally, attacker, aim, number > 0)))
        shares = [tallies for tallies in distributed.gather(own) if tallies]
        return [Tally.joined(each, side_by_side=True) for each in zip(*shares, strict=True)]

    def fields(self, spec: AttackSpec, aim: Aim, tally: Tally) -> dict[str, object]:
        """Return what the rows of one attack on one aim share."""
        several = len(aim.paths) > 1
        rows = sum(len(scorer.paths) for scorer in self.scorers(aim).values())
        fields = spec.model_dump() | {"seed": self.seed, "seconds": tally.seconds / rows}
        fields["gradient_draws"] = spec.gradient_draws or aim.target.search_draws
        if self.scored is None:
            return fields | {"mode": "all" if several else "single"}
        source_path = "all" if several else aim.paths[0]
        return fields | {"mode": "transfer", "source": self.name, "source_path": source_path}

    def _tally(self, attacker: Attacker, aim: Aim, sibling: bool) -> Tally:
        pool, draws, started = self._pool, attacker.spec.draws, time.perf_counter()
        slope = self._clean.slope(aim.target, attacker.spec) if self.keep_slopes else None
        known = self._clean.logits(aim.target)
        scorers = {name: scorer.target for name, scorer in self.scorers(aim).items()}
        clean = {name: self._clean.chances(target, draws) for name, target in scorers.items()}
        with own_stream(aim.target.device, self.seed, 2, int(pool.index[0])):
            verdict = attacker.attack(aim.target, pool, known, sibling, slope)
            robust = {}
            for name, target in scorers.items():
                logits = verdict.logits if target is aim.target else target.logits(verdict.images)
                robust[name] = chances(target, pool, verdict.images, logits, self.seed, draws)
        return Tally(
            clean,
            robust,
            dict(verdict.broken) if attacker.spec.is_thorough else {},
            verdict.signs,
            int(verdict.blind.sum()),
            time.perf_counter() - started,
            verdict.images.cpu() if self.keep_images else None,
        )

    def _within_memory(self, work: Callable[[], Value]) -> Value:
        """Halve the batch until the work fits the device."""
        aims = [self.selection.whole, *self.selection.aims, *(self.scored or {}).values()]
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                size = AttackedModel.batch_for(aims[1].target, self._pool.pixels.shape) // 2
            if size == 0:
                raise OmpError("the device has no memory for even one image: try --device cpu")
            self.progress(Note(f"Out of device memory: going on with batches of {size}"))
            for aim in aims:
                aim.target.batch_size = size


def _on_disk(split: Split) -> Tensor:
    with scratch_file() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=split.pixels.shape))
