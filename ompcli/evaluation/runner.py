"""Runs attacks on a model over a whole split, a chunk of images at a time."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from ompcli.attacks.planning import find_attack, with_target
from ompcli.attacks.problem import problem_for
from ompcli.attacks.verifier import Verifier
from ompcli.core import distributed
from ompcli.core.draws import own_stream
from ompcli.core.errors import OmpError
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.results import Row
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.data.spool import scratch_file
from ompcli.evaluation.cache import ResultCache, Results
from ompcli.evaluation.chunks import ChunkResult, majority, predicted
from ompcli.evaluation.clean import CleanChunk, chances, chunks
from ompcli.evaluation.curves import Curve, curves
from ompcli.evaluation.examples import Example, examples_of
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers, Selection

Value = TypeVar("Value")
_MOST_GRADIENTS = 16
"""Each takes the memory of a chunk."""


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
    attacked, groups = selection.attacked, curves(specs)
    job = _Job(name, selection, scored, seed, keep_images, progress)
    job.share_gradients(groups)
    parts: dict[AttackSpec, list[list[ChunkResult]]] = {
        spec: [[] for _ in attacked] for spec in specs
    }
    images = {spec: [_on_disk(split) if keep_images else None for _ in attacked] for spec in specs}
    store, computed = None, set()
    for rows, chunk in chunks(selection.whole.model, split):
        is_long = (rows.stop < len(split) or len(groups) > 1) and any(s.is_thorough for s in specs)
        if store is None and (is_long or cache != "resume"):
            store = ResultCache(job.models(), split, *job.settings(), cache == "resume")
        job.begin(chunk)
        for number, group in enumerate(groups):
            stores = store and (group[0].is_thorough or cache != "resume")
            results = store.recall(group, rows) if store and stores and cache != "renew" else None
            if results is None:
                width = (rows.stop - rows.start) / len(groups)
                report = partial(job.report, rows.start + number * width, width, len(split))
                results = job.attack(group, report)
                computed.update(group)
                if store and stores:
                    store.keep(group, rows, results)
            elif rows.start == 0 and cache == "resume":
                progress(Note("Resuming an attack that was interrupted"))
            for (place, path), (radius, spec) in itertools.product(
                enumerate(results), enumerate(group)
            ):
                result, on_disk = path[radius], images[spec][place]
                if on_disk is not None and result.images is not None:
                    on_disk[rows], result.images = result.images, None
                if earlier := parts[spec][place]:
                    result.thin_examples(earlier[-1])
                earlier.append(result)
    if store and (cache == "resume" or not store.lasts):
        store.clear()
    outcomes = [
        Outcome(
            row.model_copy(update={"kept": cache == "keep" and spec not in computed}),
            scores,
            before,
            after,
            asked[spec],
            split,
            examples,
            on_disk,
        )
        for spec in specs
        for classifiers, each, on_disk in zip(attacked, parts[spec], images[spec], strict=True)
        for row, scores, before, after, examples in job.rows(
            spec, classifiers, ChunkResult.joined(each), split
        )
    ]
    _count_broken_alone(outcomes)
    return outcomes


def attack_once(model: AttackedModel, images: Split, spec: AttackSpec, seed: int) -> Verifier:
    """Attack a few images, all in one chunk."""
    chunk, spec = images.to(model.device), with_target(spec, images.classes)
    with own_stream(model.device, seed):
        problem = problem_for(spec, model, chunk.images(), chunk.labels, chunk.index, seed)
        return next(Curve([spec]).run(problem, model.logits(problem.clean)))


@dataclass
class _Job:
    """The work on one chunk after another."""

    name: str
    selection: Selection
    scored: Mapping[str, Classifiers] | None
    seed: int
    keep_images: bool
    progress: Progress

    def scorers(self, classifiers: Classifiers) -> Mapping[str, Classifiers]:
        return self.scored or {self.name: classifiers}

    def models(self) -> list[AttackedModel]:
        return [
            classifiers.model
            for classifiers in (self.selection.whole, *(self.scored or {}).values())
        ]

    def settings(self) -> list[object]:
        """Return what decides the results, besides the models, the images and the attack."""
        paths = [classifiers.paths for classifiers in self.selection.attacked]
        return [paths, self.seed, self.keep_images, self.selection.whole.model.batch_size]

    def share_gradients(self, groups: Sequence[Sequence[AttackSpec]]) -> None:
        """Decide whether the clean pass also gives the first gradient.

        Several paths share one pass without it, so they gain only if a gradient is used twice.
        """
        uses = sum(len(group) for group in groups if Curve(group).uses_clean_gradient)
        paths = len(self.selection.attacked)
        self._shares_gradients = paths == 1 or (uses > 1 and paths <= _MOST_GRADIENTS)

    def begin(self, chunk: Split) -> None:
        self._chunk, self._clean = chunk, CleanChunk(self.selection, chunk, self.seed)

    def report(self, start: float, width: float, total: int, share: float) -> None:
        self.progress(Advance("attacking", start + share * width, total))

    def attack(self, specs: Sequence[AttackSpec], report: Callable[[float], None]) -> Results:
        """Return the results of one curve, over every rank's share of the chunk."""
        attacked, curve, own = self.selection.attacked, Curve(specs), []
        for number, classifiers in enumerate(attacked if len(self._chunk) else []):

            def on_path(share: float, number: int = number) -> None:
                report((number + share) / len(attacked))

            on_path(0)
            own.append(self._within_memory(partial(self._on_path, curve, classifiers, on_path)))
        shares = [results for results in distributed.gather(own) if results]
        return [
            [ChunkResult.joined(each, side_by_side=True) for each in zip(*path, strict=True)]
            for path in zip(*shares, strict=True)
        ]

    def rows(
        self, spec: AttackSpec, classifiers: Classifiers, result: ChunkResult, split: Split
    ) -> list[tuple[Row, Tensor, Tensor, Tensor, list[Example]]]:
        """Return the rows of one attack on one model, each with what an `Outcome` holds of it."""
        scorers, several = self.scorers(classifiers), len(classifiers.paths) > 1
        fields = spec.model_dump() | {
            "seed": self.seed,
            "seconds": result.seconds / sum(len(scorer.paths) for scorer in scorers.values()),
            "gradient_draws": spec.gradient_draws or classifiers.model.eot_draws,
            "method": find_attack(spec.attack)(spec).method(classifiers.model),
            "mode": "all" if several else "single",
        }
        if self.scored is not None:
            source_path = "all" if several else classifiers.paths[0]
            fields |= {"mode": "transfer", "source": self.name, "source_path": source_path}
        return [
            (*row, [] if member else result.examples[place])
            for place, (name, scorer) in enumerate(scorers.items())
            for member, row in enumerate(
                result.rows(place, scorer, split, fields | {"model": name})
            )
        ]

    def _on_path(
        self, curve: Curve, classifiers: Classifiers, report: Callable[[float], None]
    ) -> list[ChunkResult]:
        chunk, model, spec = self._chunk, classifiers.model, curve.specs[0]
        started, results = time.perf_counter(), list[ChunkResult]()
        problem = problem_for(spec, model, chunk.images(), chunk.labels, chunk.index, self.seed)
        if self._shares_gradients and curve.uses_clean_gradient:
            problem = replace(problem, clean_gradient=self._clean.gradient(problem, spec))
        known = self._clean.logits(model)
        with own_stream(model.device, self.seed, 2, int(chunk.index[0])):
            for verifier in curve.run(replace(problem, report=report), known):
                results.append(self._scored(verifier, classifiers, spec))
                if len(results) > 1:
                    results[-1].hold_below(results[-2])
        for result in results:
            result.seconds = (time.perf_counter() - started) / len(results)
        return results

    def _scored(
        self, verifier: Verifier, classifiers: Classifiers, spec: AttackSpec
    ) -> ChunkResult:
        criterion, labels = verifier.problem.criterion, self._chunk.labels
        aimed_at = replace(self._chunk, labels=criterion.classes(labels))
        clean, robust, before, after, examples = [], [], [], [], []
        for scorer in self.scorers(classifiers).values():
            model = scorer.model
            logits = (
                verifier.logits if model is classifiers.model else model.logits(verifier.images)
            )
            given = chances(model, aimed_at, verifier.images, logits, self.seed, spec.draws)
            clean.append(self._clean.chances(model, spec.draws))
            robust.append(criterion.robust(labels, clean[-1], given))
            before.append(predicted(model, self._clean.logits(model)))
            after.append(predicted(model, logits))
            was, now = (
                (majority(each) if scorer.paths == ("random",) else each)[0]
                for each in (before[-1], after[-1])
            )
            fell = (now >= 0) if spec.target is None else (now == spec.target)
            broken = (was == labels.cpu()) & (now != was) & fell
            examples.append(examples_of(self._chunk, broken, verifier.images, now))
        stages = verifier.broken if spec.is_thorough else {}
        standing = verifier.open_rows()
        return ChunkResult(
            clean,
            robust,
            before,
            after,
            examples,
            {stage: broken.sum(1).cpu() for stage, broken in stages.items()},
            verifier.broken_late.sum(1).cpu(),
            verifier.signs,
            int(verifier.zero_gradient.sum()),
            int(verifier.masked[standing].sum()),
            0.0,
            verifier.images.to("cpu", copy=True) if self.keep_images else None,
        )

    def _within_memory(self, work: Callable[[], Value]) -> Value:
        """Halve the batch until the work fits the device."""
        models = [*(classifiers.model for classifiers in self.selection.attacked), *self.models()]
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                size = AttackedModel.batch_for(models[0], self._chunk.pixels.shape) // 2
            if size == 0:
                raise OmpError("the device has no memory for even one image: try --device cpu")
            self.progress(Note(f"Out of device memory: going on with batches of {size}"))
            for model in models:
                model.batch_size = size


def _count_broken_alone(outcomes: Sequence[Outcome]) -> None:
    """Where the audit and AutoAttack met the same model and radius, count what each alone broke."""
    rivals = [o for o in outcomes if o.row.attack in ("audit", "autoattack")]
    for one, other in itertools.permutations(rivals, 2):
        if one.row.attack != other.row.attack and all(
            getattr(one.row, name) == getattr(other.row, name)
            for name in ("model", "path", "norm", "eps")
        ):
            one.row.broken_alone = (other.scores - one.scores).clamp_min(0).sum().item()


def _on_disk(split: Split) -> Tensor:
    with scratch_file() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=split.pixels.shape))
