"""Evaluation without labels: each classifier is held to its own clean answers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ompcli.core import distributed
from ompcli.core.draws import own_stream
from ompcli.data.split import Split
from ompcli.evaluation.chunks import majority, predicted
from ompcli.evaluation.clean import chunks
from ompcli.evaluation.runner import Outcome
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers, Selection

Scored = Mapping[str, Classifiers] | None


def by_own_answers(
    evaluate: Callable[[Selection, Split, Scored], list[Outcome]],
    selection: Selection,
    split: Split,
    scored: Scored,
    seed: int,
) -> list[Outcome]:
    """Return the outcomes in their usual order, from a run for each set of answers."""
    runs = []
    for attacked in selection.attacked:
        for one in [{name: each} for name, each in scored.items()] if scored else [None]:
            (scorer,) = one.values() if one else [attacked]
            own = replace(split, labels=_answers(scorer.model, split, seed))
            runs.append(evaluate(Selection(attacked, [attacked]), own, one))
    specs = list(dict.fromkeys(outcome.spec for outcome in runs[0]))
    return sorted((each for run in runs for each in run), key=lambda each: specs.index(each.spec))


def _answers(model: AttackedModel, split: Split, seed: int) -> torch.Tensor:
    parts = []
    for rows, chunk in chunks(model, split):
        own = None
        if len(chunk):
            with own_stream(model.device, seed, 4, rows.start):
                own = majority(predicted(model, model.logits(chunk.images())))[0].clamp_min(0)
        parts += [part for part in distributed.gather(own) if part is not None]
    return torch.cat(parts).long()
