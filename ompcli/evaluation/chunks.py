"""What one attack left of a chunk of images: all that a row needs, and small enough to keep."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.core.results import Row
from ompcli.data.split import Split
from ompcli.evaluation.scores import accuracy, figures
from ompcli.models.selection import Classifiers

_TOLERATED = 0.02
"""The share of the images that may be masked in a reliable row. It bounds the row's error."""


@dataclass
class ChunkResult:
    """Scores are [members, images], in a list with an entry for each scored model."""

    clean: list[Tensor]
    robust: list[Tensor]
    broken: dict[str, Tensor]
    """For each stage, [members]."""
    broken_late: Tensor
    signs: list[str]
    zero_gradients: int
    masked: int
    seconds: float
    images: Tensor | None

    @staticmethod
    def joined(parts: Sequence["ChunkResult"], *, side_by_side: bool = False) -> "ChunkResult":
        """Return one result for consecutive images. `side_by_side`: they took the same time."""
        seconds = [part.seconds for part in parts]
        stages = dict.fromkeys(stage for part in parts for stage in part.broken)
        images = [part.images for part in parts if part.images is not None]
        return ChunkResult(
            [torch.cat(each, 1) for each in zip(*(part.clean for part in parts), strict=True)],
            [torch.cat(each, 1) for each in zip(*(part.robust for part in parts), strict=True)],
            {s: torch.stack([p.broken[s] for p in parts if s in p.broken]).sum(0) for s in stages},
            torch.stack([part.broken_late for part in parts]).sum(0),
            list(dict.fromkeys(sign for part in parts for sign in part.signs)),
            sum(part.zero_gradients for part in parts),
            sum(part.masked for part in parts),
            max(seconds) if side_by_side else sum(seconds),
            torch.cat(images) if images else None,
        )

    def hold_below(self, smaller: "ChunkResult") -> None:
        """Take a smaller radius's example wherever it scored lower, as a random model's may."""
        lower = smaller.robust[0].mean(0) < self.robust[0].mean(0)
        for ours, theirs in zip(self.robust, smaller.robust, strict=True):
            ours[:, lower] = theirs[:, lower]
        if self.images is not None and smaller.images is not None:
            self.images[lower] = smaller.images[lower]

    def rows(
        self, place: int, classifiers: Classifiers, split: Split, fields: Mapping[str, object]
    ) -> Iterator[tuple[Row, Tensor]]:
        """Yield the rows of one scored model, each with its images' scores."""
        clean, robust = self.clean[place], self.robust[place]
        common = dict(fields) | {
            "data": split.name,
            "split": split.part,
            "left_out": split.left_out,
            "noisy": classifiers.model.is_noisy,
            "batch_dependent": classifiers.model.batch_dependent,
            "zero_gradients": self.zero_gradients,
            "signs": self.signs,
            "masked": self.masked,
            "reliable": self.masked <= _TOLERATED * len(split),
        }
        if classifiers.paths == ("random",):
            common["every_path_accuracy"] = accuracy(robust.prod(0))
            clean, robust = clean.mean(0, keepdim=True), robust.mean(0, keepdim=True)
        for member, (path, was, now) in enumerate(
            zip(classifiers.paths, clean, robust, strict=True)
        ):
            counts = {
                stage: (each[member] if len(each) == len(classifiers.paths) else each.mean()).item()
                for stage, each in (self.broken | {"": self.broken_late}).items()
            }
            own = {"path": path, "broken_late": counts.pop(""), "stages": counts}
            measured = figures(was, now, split.labels.cpu(), len(split.classes))
            yield Row.model_validate(common | measured | own), now
