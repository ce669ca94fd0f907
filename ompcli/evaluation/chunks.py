"""What one attack left of a chunk of images: all that a row needs, and small enough to keep."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ompcli.core.results import Row
from ompcli.data.split import Split
from ompcli.evaluation.examples import Example, thinned
from ompcli.evaluation.scores import accuracy, figures
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers

_TOLERATED = 0.02
"""The share of the images that may be masked or within reach in a reliable row."""


def predicted(model: AttackedModel, logits: Tensor) -> Tensor:
    """Return [members, images] on the CPU: the classes given, or -1 for logits with a NaN."""
    top, classes = logits.max(-1)
    classes = classes.masked_fill(top.isnan(), -1).to("cpu", torch.int32)
    return majority(classes) if model.is_random else classes


def majority(predictions: Tensor) -> Tensor:
    """Return [1, images]: the commonest class among paths or draws."""
    return predictions.mode(0, keepdim=True).values


@dataclass
class ChunkResult:
    """Scores and predictions are [members, images], in a list with one for each scored model."""

    clean: list[Tensor]
    robust: list[Tensor]
    clean_predictions: list[Tensor]
    predictions: list[Tensor]
    examples: list[list[Example]]
    """For each scored model, some images that its first row lost."""
    broken: dict[str, Tensor]
    """For each stage, [members]."""
    broken_late: Tensor
    signs: list[str]
    zero_gradients: int
    masked: int
    within_reach: float
    """The standing images that an audit at a low effort expects a higher one to break."""
    seconds: float
    images: Tensor | None

    @staticmethod
    def joined(parts: Sequence["ChunkResult"], *, side_by_side: bool = False) -> "ChunkResult":
        """Return one result for consecutive images. `side_by_side`: they took the same time."""
        seconds = [part.seconds for part in parts]
        stages = dict.fromkeys(stage for part in parts for stage in part.broken)
        images = [part.images for part in parts if part.images is not None]

        def by_model(name: str) -> Iterator[tuple[Any, ...]]:
            return zip(*(getattr(part, name) for part in parts), strict=True)

        return ChunkResult(
            [torch.cat(each, 1) for each in by_model("clean")],
            [torch.cat(each, 1) for each in by_model("robust")],
            [torch.cat(each, 1) for each in by_model("clean_predictions")],
            [torch.cat(each, 1) for each in by_model("predictions")],
            [thinned(list(itertools.chain(*each))) for each in by_model("examples")],
            {s: torch.stack([p.broken[s] for p in parts if s in p.broken]).sum(0) for s in stages},
            torch.stack([part.broken_late for part in parts]).sum(0),
            list(dict.fromkeys(sign for part in parts for sign in part.signs)),
            sum(part.zero_gradients for part in parts),
            sum(part.masked for part in parts),
            sum(part.within_reach for part in parts),
            max(seconds) if side_by_side else sum(seconds),
            torch.cat(images) if images else None,
        )

    def hold_below(self, smaller: "ChunkResult") -> None:
        """Take a smaller radius's example wherever it scored lower, as a random model's may."""
        lower = smaller.robust[0].mean(0) < self.robust[0].mean(0)
        for ours, theirs in zip(
            self.robust + self.predictions, smaller.robust + smaller.predictions, strict=True
        ):
            ours[:, lower] = theirs[:, lower]
        if self.images is not None and smaller.images is not None:
            self.images[lower] = smaller.images[lower]

    def drop_spare_examples(self, earlier: "ChunkResult") -> None:
        """Drop those that add nothing to the last chunk's, so that the cache does not hold them."""
        for theirs, ours in zip(earlier.examples, self.examples, strict=True):
            shown = {each["index"] for each in thinned(theirs + ours)}
            ours[:] = [each for each in ours if each["index"] in shown]

    def take_examples(self, earlier: "ChunkResult") -> None:
        """Take over the last chunk's examples, and keep the few that will be shown."""
        pairs = zip(earlier.examples, self.examples, strict=True)
        self.examples = [thinned(theirs + ours) for theirs, ours in pairs]
        earlier.examples = [[] for _ in earlier.examples]

    def rows(
        self, place: int, classifiers: Classifiers, split: Split, fields: Mapping[str, object]
    ) -> Iterator[tuple[Row, Tensor, Tensor, Tensor]]:
        """Yield the rows of one scored model, with their scores and both kinds of predictions."""
        clean, robust = self.clean[place], self.robust[place]
        before, after = self.clean_predictions[place], self.predictions[place]
        # An expected count, less its standard deviation: one or two images are no evidence.
        likely = int(self.within_reach - self.within_reach**0.5)
        common = dict(fields) | {
            "data": split.name,
            "split": split.part,
            "left_out": split.left_out,
            "noisy": classifiers.model.is_noisy,
            "batch_dependent": classifiers.model.batch_dependent,
            "zero_gradients": self.zero_gradients,
            "signs": self.signs,
            "masked": self.masked,
            "reliable": self.masked + likely <= _TOLERATED * len(split),
        }
        if classifiers.paths == ("random",):
            common["every_path_accuracy"] = accuracy(robust.prod(0))
            clean, robust = clean.mean(0, keepdim=True), robust.mean(0, keepdim=True)
            before, after = majority(before), majority(after)
        for member, (path, was, now) in enumerate(
            zip(classifiers.paths, clean, robust, strict=True)
        ):
            counts = {
                stage: (each[member] if len(each) == len(classifiers.paths) else each.mean()).item()
                for stage, each in (self.broken | {"": self.broken_late}).items()
            }
            own = {"path": path, "broken_late": counts.pop(""), "stages": counts}
            measured = figures(was, now, split.labels.cpu(), split.classes)
            if not split.is_labelled:  # The model's own answers have no balance to speak of.
                measured |= {
                    "measure": "stability",
                    "stability": accuracy(now),
                    "unbalanced": False,
                }
            yield Row.model_validate(common | measured | own), now, before[member], after[member]
