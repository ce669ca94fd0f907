"""What one attack left of some images: all that a row needs, and small enough to keep."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.core.results import Row
from ompcli.data.split import Split
from ompcli.evaluation.scores import accuracy, figures
from ompcli.models.selection import Aim


@dataclass
class Tally:
    """Of one attack on one aim. Scores are [members, images], under each scored model's name."""

    clean: dict[str, Tensor]
    robust: dict[str, Tensor]
    broken: dict[str, Tensor]
    signs: list[str]
    blind: int
    seconds: float
    images: Tensor | None

    @staticmethod
    def joined(parts: Sequence["Tally"], *, side_by_side: bool = False) -> "Tally":
        """Return one tally for consecutive images. `side_by_side`: they took the same time."""
        first, seconds = parts[0], [part.seconds for part in parts]
        stages = dict.fromkeys(stage for part in parts for stage in part.broken)
        images = [part.images for part in parts if part.images is not None]
        return Tally(
            {name: torch.cat([part.clean[name] for part in parts], 1) for name in first.clean},
            {name: torch.cat([part.robust[name] for part in parts], 1) for name in first.robust},
            {s: torch.stack([p.broken[s] for p in parts if s in p.broken]).sum(0) for s in stages},
            list(dict.fromkeys(sign for part in parts for sign in part.signs)),
            sum(part.blind for part in parts),
            max(seconds) if side_by_side else sum(seconds),
            torch.cat(images) if images else None,
        )

    def rows(
        self, name: str, aim: Aim, split: Split, fields: Mapping[str, object]
    ) -> Iterator[tuple[Row, Tensor]]:
        """Yield the rows of one scored model, each with its images' scores."""
        clean, robust = self.clean[name], self.robust[name]
        common = dict(fields) | {"model": name, "data": split.name, "split": split.part}
        common["left_out"] = split.left_out
        common |= {"noisy": aim.target.is_noisy, "zero_gradients": self.blind, "signs": self.signs}
        if aim.paths == ("random",):
            common["every_path_accuracy"] = accuracy(robust.prod(0))
            clean, robust = clean.mean(0, keepdim=True), robust.mean(0, keepdim=True)
        for member, (path, was, now) in enumerate(zip(aim.paths, clean, robust, strict=True)):
            stages = {
                stage: (counts[member] if len(counts) == len(aim.paths) else counts.mean()).item()
                for stage, counts in self.broken.items()
            }
            measured = figures(was, now, split.labels.cpu(), len(split.classes))
            yield Row.model_validate(common | measured | {"path": path, "stages": stages}), now
