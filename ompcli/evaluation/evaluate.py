"""Runs attacks on a model's targets over a whole split."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.data.split import Split
from ompcli.evaluation.judge import judge_attack, pools
from ompcli.evaluation.scores import accuracy, figures
from ompcli.progress import Advance, Progress, silent
from ompcli.results import Row
from ompcli.specs import AttackSpec
from ompcli.targets.paths import Aim, Selection
from ompcli.targets.target import Target


@dataclass(frozen=True)
class Outcome:
    """A row, and what it was computed from."""

    row: Row
    scores: Tensor
    """Each image's chance of a right answer under the attack."""
    images: Tensor | None
    """The adversarial images, if they were asked for."""


def clean_logits(target: Target, split: Split, progress: Progress = silent) -> Tensor:
    """Return [members, images, classes] on the CPU."""
    parts, done = [], 0
    for pool in pools(target, split):
        progress(Advance("clean images", done, len(split)))
        parts.append(target.logits(pool.images()).cpu())
        done += len(pool)
    return torch.cat(parts, 1)


def clean_accuracies(target: Target, split: Split, progress: Progress = silent) -> list[float]:
    """Return each member's accuracy."""
    right = target.right(clean_logits(target, split, progress), split.labels.cpu())
    return [accuracy(member) for member in right]


def evaluate(
    name: str,
    selection: Selection,
    split: Split,
    specs: Sequence[AttackSpec],
    seed: int,
    *,
    keep_images: bool = False,
    progress: Progress = silent,
) -> Iterator[Outcome]:
    """Yield an outcome for each attack and row, in that order."""
    clean = clean_logits(selection.whole.target, split, progress).chunk(len(selection.aims))
    done, total = 0, len(specs) * len(selection.aims) * len(split)
    for spec in specs:
        for aim, before in zip(selection.aims, clean, strict=True):
            started = time.perf_counter()
            after, images, blind, at = [], [], 0, 0
            for pool in pools(aim.target, split):
                progress(Advance("attacking", done + at, total))
                known = before[:, at : at + len(pool)].to(aim.target.device)
                verdict = judge_attack(aim.target, pool, known, spec, seed)
                after.append(verdict.logits.cpu())
                blind += int(verdict.blind.sum())
                if keep_images:
                    images.append(verdict.images.cpu())
                at += len(pool)
            done += at
            seconds = time.perf_counter() - started
            fields = spec.model_dump() | {"model": name, "seed": seed, "zero_gradients": blind}
            fields["seconds"] = seconds / len(aim.paths)
            fields["mode"] = "all" if len(aim.paths) > 1 else "single"
            kept = torch.cat(images) if keep_images else None
            for row, scores in score_rows(aim, split, before, torch.cat(after, 1), fields):
                yield Outcome(row, scores, kept)


def score_rows(
    aim: Aim, split: Split, before: Tensor, after: Tensor, fields: dict[str, object]
) -> Iterator[tuple[Row, Tensor]]:
    """Yield an aim's rows, each with its scores, from the logits before and after an attack."""
    labels = split.labels.cpu()
    clean, robust = (aim.target.right(logits, labels).double() for logits in (before, after))
    fields = fields | {"data": split.name, "split": split.part}
    if aim.paths == ("random",):
        fields["every_path_accuracy"] = accuracy(robust.prod(0))
        clean, robust = clean.mean(0, keepdim=True), robust.mean(0, keepdim=True)
    for path, was, now in zip(aim.paths, clean, robust, strict=True):
        measured = figures(was, now, labels, len(split.classes))
        yield Row.model_validate(fields | measured | {"path": path}), now
