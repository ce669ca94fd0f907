"""Runs attacks on a model's targets over a whole split."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.data.split import Split
from ompcli.draws import Draws
from ompcli.evaluation.judge import judge_attack, pools
from ompcli.evaluation.scores import accuracy, figures
from ompcli.progress import Advance, Progress, silent
from ompcli.results import Row
from ompcli.specs import DRAWS, AttackSpec
from ompcli.targets.noisy import NoisyTarget
from ompcli.targets.paths import Aim, Selection
from ompcli.targets.target import Target


@dataclass(frozen=True)
class Outcome:
    """A row, and what it was computed from."""

    row: Row
    scores: Tensor
    """Each image's chance of a right answer under the attack."""
    images: Tensor | None = None
    """The adversarial images, if they were asked for."""


def clean_logits(target: Target, split: Split, progress: Progress = silent) -> Tensor:
    """Return [members, images, classes] on the CPU."""
    parts = []
    for rows, pool in pools(target, split):
        progress(Advance("clean images", rows.start, len(split)))
        parts.append(target.logits(pool.images()).cpu())
    return torch.cat(parts, 1)


def chances(target: Target, logits: Tensor, split: Split, seed: int, draws: int) -> Tensor:
    """Return [members, images]: the chance of a right answer, on draws that no attack has seen."""
    parts = []
    size = max(1, 2**22 // (draws * len(logits) * logits.shape[-1]))
    for part, known in zip(split.chunks(size), logits.split(size, 1), strict=True):
        sampled = target.sample(known.to(target.device), Draws(seed, part.index), "judge", draws)
        parts.append(target.right(sampled, part.labels.to(target.device)).double().mean(1).cpu())
    return torch.cat(parts, 1)


def clean_accuracies(
    target: Target, split: Split, seed: int = 0, progress: Progress = silent
) -> list[float]:
    """Return each member's accuracy."""
    logits = clean_logits(target, split, progress)
    return [accuracy(member) for member in chances(target, logits, split, seed, DRAWS)]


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
            after, images, blind = [], [], 0
            for rows, pool in pools(aim.target, split):
                progress(Advance("attacking", done + rows.start, total))
                verdict = judge_attack(aim.target, pool, before[:, rows], spec, seed)
                after.append(verdict.logits.cpu())
                blind += int(verdict.blind.sum())
                if keep_images:
                    images.append(verdict.images.cpu())
            done += len(split)
            fields: dict[str, object] = {
                "model": name,
                "mode": "all" if len(aim.paths) > 1 else "single",
                "zero_gradients": blind,
                "seconds": (time.perf_counter() - started) / len(aim.paths),
            }
            kept = torch.cat(images) if keep_images else None
            logits = (before, torch.cat(after, 1))
            for row, scores in score_rows(aim, split, logits, spec, seed, fields):
                yield Outcome(row, scores, kept)


def score_rows(
    aim: Aim,
    split: Split,
    logits: tuple[Tensor, Tensor],
    spec: AttackSpec,
    seed: int,
    fields: dict[str, object],
) -> Iterator[tuple[Row, Tensor]]:
    """Yield an aim's rows, each with its scores, from the logits before and after an attack."""
    clean, robust = (chances(aim.target, each, split, seed, spec.draws) for each in logits)
    fields = spec.model_dump() | fields | {"data": split.name, "split": split.part, "seed": seed}
    fields["noisy"] = isinstance(aim.target, NoisyTarget)
    if aim.paths == ("random",):
        fields["every_path_accuracy"] = accuracy(robust.prod(0))
        clean, robust = clean.mean(0, keepdim=True), robust.mean(0, keepdim=True)
    for path, was, now in zip(aim.paths, clean, robust, strict=True):
        measured = figures(was, now, split.labels.cpu(), len(split.classes))
        yield Row.model_validate(fields | measured | {"path": path}), now
