"""The file that --per-image asks for."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from ompcli.core.files import replacing
from ompcli.core.outputs import PER_IMAGE_COLUMNS
from ompcli.core.text import printable
from ompcli.evaluation.runner import Outcome
from ompcli.report.formats import inert

_OF_THE_ROW = ("model", "attack", "norm", "radius", "path", "target", "measure", "reliable")
_OF_A_TRANSFER = ("source", "source_path")


def write_per_image(file: Path, outcomes: Sequence[Outcome]) -> None:
    more = _OF_A_TRANSFER if outcomes[0].row.source else ()
    with replacing(file) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow([*PER_IMAGE_COLUMNS, "robust", *_OF_THE_ROW, *more])
        for outcome in outcomes:
            writer.writerows(_lines(outcome))


def _lines(outcome: Outcome) -> Iterator[list[object]]:
    row, split = outcome.row, outcome.split
    setting = [row.name or row.model, row.attack, row.norm, row.eps, row.path, row.target_name]
    setting += [row.measure, str(row.reliable)]
    if row.source:
        setting += [row.source, row.source_path]
    cells = [_text(value) if isinstance(value, str) else value for value in setting]
    names = [*map(_text, split.classes), ""]  # The last is for -1: an answer that was not a number.
    classes = (split.labels, outcome.clean_predictions, outcome.predictions)
    for index, file, score, *numbers in zip(
        split.index.tolist(),
        split.file_names(),
        outcome.scores.tolist(),
        *(each.tolist() for each in classes),
        strict=True,
    ):
        yield [index, _text(file), *(names[number] for number in numbers), f"{score:g}", *cells]


def _text(text: str) -> str:
    return inert(printable(text))
