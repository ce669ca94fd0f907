"""Runs attacks on a model over a whole split, a chunk of images at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ompcli.attacks.planning import with_target
from ompcli.attacks.problem import problem_for
from ompcli.attacks.verifier import Verifier
from ompcli.core.draws import own_stream
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import Row
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.data.spool import scratch_file
from ompcli.evaluation.cache import ResultCache, Results
from ompcli.evaluation.chunks import ChunkResult
from ompcli.evaluation.clean import chunks
from ompcli.evaluation.curves import Curve, curves
from ompcli.evaluation.examples import Example
from ompcli.evaluation.job import Job
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers, Selection


@dataclass(frozen=True)
class Outcome:
    """A row, and what it was computed from."""

    row: Row
    scores: Tensor
    """Each image's chance of a right answer under the attack."""
    clean_predictions: Tensor
    predictions: Tensor
    """Each adversarial image's class. A random model's is its likeliest."""
    spec: AttackSpec
    """The attack as it was asked for."""
    split: Split
    examples: list[Example]
    """A few images that were right, and that the attack broke."""
    images: Tensor | None = None
    """The adversarial images, if they were asked for. They lie on disk."""


def evaluate(
    name: str,
    selection: Selection,
    split: Split,
    specs: Sequence[AttackSpec],
    seed: int,
    *,
    scored: Mapping[str, Classifiers] | None = None,
    keep_images: bool = False,
    cache: Literal["resume", "keep", "renew"] = "resume",
    progress: Progress = silent,
) -> list[Outcome]:
    """Return an outcome for each attack and row, in that order.

    Args:
        scored: In a transfer, the models whose rows these are. By default, the attacked one.
        cache: "resume" keeps a long attack's chunks until it ends. "keep" keeps every result for
            later commands, and "renew" does too, but reads none.
    """
    asked = {with_target(spec, split.classes): spec for spec in specs}
    specs = [with_target(spec, split.classes) for spec in specs]
    job, groups = Job(name, selection, scored, seed, keep_images, progress), curves(specs)
    job.share_gradients(groups)
    found = {
        spec: [_Collected(_on_disk(split) if keep_images else None) for _ in selection.attacked]
        for spec in specs
    }
    store = None
    for rows, chunk in chunks(selection.whole.model, split):
        is_long = (rows.stop < len(split) or len(groups) > 1) and any(s.is_thorough for s in specs)
        if store is None and (is_long or cache != "resume"):
            store = ResultCache(job.models(), split, *job.settings(), cache == "resume")
        job.begin(chunk)
        width = (rows.stop - rows.start) / len(groups)
        for number, group in enumerate(groups):
            keeper = store if group[0].is_thorough or cache != "resume" else None
            results = keeper.recall(group, rows) if keeper and cache != "renew" else None
            if results is None:
                report = partial(job.report, rows.start + number * width, width, len(split))
                results = job.attack(group, report)
                for collected, result in _each(found, group, results):
                    collected.note_computed(result)
                if keeper:
                    keeper.keep(group, rows, results)
            elif rows.start == 0 and cache == "resume":
                progress(Note("Resuming an attack that was interrupted"))
            for collected, result in _each(found, group, results):
                collected.add(rows, result)
    if store and (cache == "resume" or not store.lasts):
        store.clear()
    outcomes = []
    for spec in specs:
        for classifiers, each in zip(selection.attacked, found[spec], strict=True):
            result, kept = ChunkResult.joined(each.parts), cache == "keep" and not each.computed
            for row, scores, before, after, examples in job.rows(spec, classifiers, result, split):
                row = row.model_copy(update={"kept": kept})
                outcomes.append(
                    Outcome(row, scores, before, after, asked[spec], split, examples, each.images)
                )
    return [_with_broken_alone(outcome, outcomes) for outcome in outcomes]


@dataclass
class _Collected:
    """The chunks' results so far, of one attack on one path."""

    images: Tensor | None
    parts: list[ChunkResult] = field(default_factory=list)
    computed: bool = False
    """Whether any of them was not in the cache."""

    def note_computed(self, result: ChunkResult) -> None:
        self.computed = True
        if self.parts:
            result.drop_spare_examples(self.parts[-1])

    def add(self, rows: slice, result: ChunkResult) -> None:
        if self.images is not None and result.images is not None:
            self.images[rows], result.images = result.images, None
        if self.parts:
            result.take_examples(self.parts[-1])
        self.parts.append(result)


def _each(
    found: Mapping[AttackSpec, list[_Collected]], specs: Sequence[AttackSpec], results: Results
) -> Iterator[tuple[_Collected, ChunkResult]]:
    for place, path in enumerate(results):
        for spec, result in zip(specs, path, strict=True):
            yield found[spec][place], result


def attack_once(model: AttackedModel, images: Split, spec: AttackSpec, seed: int) -> Verifier:
    """Attack a few images, all in one chunk."""
    chunk, spec = images.to(model.device), with_target(spec, images.classes)
    with own_stream(model.device, seed):
        problem = problem_for(spec, model, chunk.images(), chunk.labels, chunk.index, seed)
        return next(Curve([spec]).run(problem, model.logits(problem.clean)))


def _with_broken_alone(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """Where the audit and AutoAttack met the same model and radius, count what each alone broke."""
    row, same = outcome.row, {"model", "path", "norm", "eps"}
    rival = {"audit": "autoattack", "autoattack": "audit"}.get(row.attack)
    for other in (each for each in outcomes if each.row.attack == rival):
        if other.row.model_dump(include=same) == row.model_dump(include=same):
            alone = (other.scores - outcome.scores).clamp_min(0).sum().item()
            return replace(outcome, row=row.model_copy(update={"broken_alone": alone}))
    return outcome


def _on_disk(split: Split) -> Tensor:
    with scratch_file() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=split.pixels.shape))
