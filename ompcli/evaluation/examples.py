"""A few of the images that an attack broke, kept as it goes for a report to show."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from ompcli.data.split import Split

_SHOWN = 8


class Example(TypedDict):
    """A plain dict, which the result cache can hold."""

    index: int
    label: int
    prediction: int
    """The class that the adversarial image got. The clean one got its label."""
    clean: Tensor
    adversarial: Tensor


def examples_of(chunk: Split, broken: Tensor, images: Tensor, predictions: Tensor) -> list[Example]:
    """Return some of a chunk's images for which `broken` is true."""
    rows = broken.nonzero()[:, 0]
    return [
        Example(
            index=int(chunk.index[row]),
            label=int(chunk.labels[row]),
            prediction=int(predictions[row]),
            clean=chunk[row : row + 1].images()[0].to("cpu", copy=True),
            adversarial=images[row].to("cpu", torch.float32, copy=True),
        )
        for row in rows[_across_classes(chunk.labels.cpu()[rows].tolist())].tolist()
    ]


def thinned(examples: Sequence[Example]) -> list[Example]:
    """Return the few that are shown."""
    return [examples[place] for place in _across_classes([each["label"] for each in examples])]


def _across_classes(labels: Sequence[int]) -> list[int]:
    """Return the places of the first of each class, then of the second, until there are enough."""
    seen, ranks = Counter[int](), []
    for label in labels:
        ranks.append(seen[label])
        seen[label] += 1
    return sorted(sorted(range(len(labels)), key=ranks.__getitem__)[:_SHOWN])
