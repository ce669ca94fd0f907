"""One model's attacks on one chunk of images, and the rows that their results make."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ompcli.attacks.planning import find_attack
from ompcli.attacks.problem import problem_for
from ompcli.attacks.verifier import Verifier
from ompcli.core import distributed
from ompcli.core.draws import own_stream
from ompcli.core.errors import OmpError
from ompcli.core.progress import Advance, Note, Progress
from ompcli.core.results import Row
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.evaluation.cache import Results
from ompcli.evaluation.chunks import ChunkResult, majority, predicted
from ompcli.evaluation.clean import CleanChunk, chances
from ompcli.evaluation.curves import Curve
from ompcli.evaluation.examples import Example, examples_of
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers, Selection

Value = TypeVar("Value")
_MOST_GRADIENTS = 16
"""Each takes the memory of a chunk."""


@dataclass
class Job:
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
        attack = find_attack(spec.attack)(spec)
        method = attack.method(classifiers.model)
        if len(self.selection.attacked) > 1 and attack.hands_on(classifiers.model):
            method += "; each path starts from the last one's examples, where they carry over"
        fields = spec.model_dump() | {
            "seed": self.seed,
            "seconds": result.seconds / sum(len(scorer.paths) for scorer in scorers.values()),
            "gradient_draws": spec.gradient_draws or classifiers.model.eot_draws,
            "method": method,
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
            verifier.within_reach[standing].sum().item(),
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
