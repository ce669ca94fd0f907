"""A CSV or TSV file of image paths and labels, as spreadsheets and scripts save it."""

import csv
import functools
import io
import itertools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.files import read_text
from ompcli.data.columns import (
    IMAGE,
    LABEL,
    SPLIT,
    class_name,
    find_column,
    label_column,
    rows_of_part,
    spare_columns,
)
from ompcli.data.folders import photo_suffixes, subfolders
from ompcli.data.listing import Listing, mentioned_split, split_kind

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_DELIMITERS = ",\t;| "
_FIRST_ROWS = 30
"""The rows in which the header and a first image are looked for."""
_OMITTED = ("", ".png", ".jpg", ".jpeg", ".JPEG", ".JPG", ".PNG", ".tif", ".tiff", ".bmp", ".webp")
"""What a table may leave off a file's name."""
_TINY_IMAGENET = ["file", "label", "left", "top", "right", "bottom"]
"""The columns of val_annotations.txt, which has no header."""

_Line = tuple[int, list[str]]
"""A line's number and its cells."""


class NoImagesError(InputError):
    """A table names no image file, so it may be about something else."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    headers: list[str]
    start: int
    """The number of the first line of data."""
    image: int
    """The column of paths."""


def list_table(file: Path, part: str | None, folder: Path | None = None) -> Listing:
    """Return a part's images, or with None all. They lie in `folder`, or else near the table."""
    text = read_text(file)
    places = _Places(file, folder)
    layout = _layout(file, text, places)
    headers, image = layout.headers, layout.image
    label = _one_hot(layout, text) or label_column(headers, image, file)
    split = find_column(headers, SPLIT)
    numbers, paths, names, splits = [], [], [], []
    for number, cells in _data(text, layout):
        numbers.append(number)
        paths.append(cells[image])
        splits.append("" if split is None else cells[split])
        if any(cells[len(headers) :]):
            raise InputError(
                f"line {number} of {file} has more cells than the table has columns: put quotes "
                f"around any text with '{layout.delimiter}' in it"
            )
        if label is not None:
            names.append(_label(cells, label, headers))
    for number, path, name in zip(numbers, paths, splits, strict=True) if any(splits) else ():
        if not (name or places.has(path)):  # Such as a line of totals.
            raise InputError(f"line {number} of {file} names no image: remove the line")
    rows, is_split = rows_of_part(splits, part, file) if part else (list(range(len(paths))), False)
    files, labelled = [], dict[str, int]()
    for row in rows:
        if not paths[row]:
            raise InputError(f"line {numbers[row]} of {file} names no image: remove the line")
        if not (found := places.find(paths[row], splits[row])):
            raise InputError(
                f"line {numbers[row]} of {file} names '{paths[row]}', and there is no such image "
                f"in {places.taken(splits[row])}: mend the path, or remove the line"
            )
        files.append(found)
        if names and not names[row]:
            raise InputError(f"line {numbers[row]} of {file} has no label: add it, or remove it")
        if names and names[first := labelled.setdefault(str(found), row)] != names[row]:
            raise InputError(
                f"lines {numbers[first]} and {numbers[row]} of {file} give {paths[row]} different "
                "labels: keep one"
            )
    return Listing(
        files,
        [names[row] for row in rows] if names else None,
        is_split,
        other_names=set(names) - {""},
        table=file,
        spellings=[paths[row] for row in rows],
    )


def read_label_list(file: Path, count: int) -> list[str]:
    """Return the labels of `count` images in a row, from a table or from a label a line."""
    text = read_text(file)
    lines, column = list(table_lines(text, "\t")), 0
    for delimiter in _DELIMITERS[:-1]:
        table = list(table_lines(text, delimiter))
        found = [find_column(cells, LABEL) for _, cells in table[:_FIRST_ROWS]]
        starts = [n for n, place in enumerate(found) if place is not None]
        # In a bare list, "class" or "y" may be a label like any other.
        if starts and (len(table[starts[0]][1]) > 1 or len(table) > count):
            lines, column = table[starts[0] + 1 :], found[starts[0]] or 0
            break
    names = [class_name("".join(cells[column : column + 1])) for _, cells in lines]
    if "" in names:
        raise InputError(f"line {lines[names.index('')][0]} of {file} has no label: add it")
    return names


class _Places:
    """Finds the folder that a table's paths start from: one for each split."""

    def __init__(self, file: Path, folder: Path | None) -> None:
        self._file, self.home = file, folder or file.parent
        self._near = [self.home, file.parent, Path(), file.parent / ".."]
        self._taken: dict[str, Path] = {}

    def taken(self, split: str) -> Path:
        return self._taken.get(split, self.home)

    def has(self, cell: str) -> bool:
        return any(_image_at(place, cell) for place in self._near) or bool(self._inner_with(cell))

    def find(self, cell: str, split: str) -> Path | None:
        if split not in self._taken and (place := self._choose(cell, split)):
            self._taken[split] = place
        return _image_at(self.taken(split), cell)

    def _choose(self, cell: str, split: str) -> Path | None:
        near = [place for place in self._near if _image_at(place, cell)]
        inner = [] if self.home in near or Path(cell).name != cell else self._inner_with(cell)
        if not inner and near:
            return near[0]
        inner = inner or self._inner_with(cell)
        kind = split_kind(split) or mentioned_split(self._file.stem)
        inner = [
            place
            for place in inner
            if kind and kind in map(mentioned_split, place.relative_to(self.home).parts)
        ] or inner
        if len(inner) > 1:
            raise InputError(
                f"{self._file} names '{cell}', which is in both {inner[0]} and {inner[1]}: give "
                "the images' folder as --data, and the table as --labels"
            )
        return inner[0] if inner else None

    def _inner_with(self, cell: str) -> list[Path]:
        return [place for place in self._inner if _image_at(place, cell)]

    @functools.cached_property
    def _inner(self) -> list[Path]:
        first = [place for place in subfolders(self.home) if os.access(place, os.R_OK)][:50]
        return first + [inner for place in first for inner in subfolders(place)[:4]]


def _image_at(folder: Path, cell: str) -> Path | None:
    name = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    names = [name] if _has_suffix(name) else [name + suffix for suffix in _OMITTED]
    if not name.isascii():  # macOS and Windows spell an accent differently.
        names += [unicodedata.normalize(form, n) for n in names for form in ("NFC", "NFD")]
    for each in names:
        # Unlike Path.is_file, this does not raise on text that is too long for a name.
        if os.path.isfile(file := folder / each):  # noqa: PTH113
            return file
    return None


def _has_suffix(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in photo_suffixes()


def table_lines(text: str, delimiter: str) -> Iterator[_Line]:
    """Yield the lines that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of the table is broken ({error})") from None


def _data(text: str, layout: _Layout) -> Iterator[_Line]:
    width = len(layout.headers)
    for number, cells in table_lines(text, layout.delimiter):
        is_comment = cells[0].startswith("#") and not any(map(_has_suffix, cells))
        if number >= layout.start and cells != layout.headers and not is_comment:
            yield number, cells + [""] * (width - len(cells))


def _layout(file: Path, text: str, places: _Places) -> _Layout:
    """Return the reading of the first lines in which a column names images, with most columns."""
    starts = {d: list(itertools.islice(table_lines(text, d), _FIRST_ROWS)) for d in _DELIMITERS}
    # Paths with a suffix come first: a number in another column may be a file's name too.
    for by_suffix in (True, False):
        found = [
            layout
            for delimiter, lines in starts.items()
            if (layout := _reading(file, delimiter, lines, places, by_suffix))
        ]
        if found:
            return max(found, key=lambda it: (len(it.headers) > 1, it.delimiter != " "))
    cells = (cell for lines in starts.values() for _, line in lines for cell in line)
    named = min(filter(_has_suffix, cells), key=len, default=None)
    example = f", such as '{named}'," if named else ""
    raise NoImagesError(
        f"{file} names no image{example} that is in {places.home}: give a path and a label on "
        "each line, or the images' folder as --data and the table as --labels"
    )


def _reading(
    file: Path, delimiter: str, lines: Sequence[_Line], places: _Places, by_suffix: bool
) -> _Layout | None:
    for place, (_, cells) in enumerate(lines):
        columns = [
            column
            for column, cell in enumerate(cells)
            if cell and _has_suffix(cell) == by_suffix and places.has(cell)
        ]
        if columns and find_column(cells, IMAGE) not in columns:
            return _with_header(file, delimiter, lines, place, columns)
    return None


def _with_header(
    file: Path, delimiter: str, lines: Sequence[_Line], first: int, columns: list[int]
) -> _Layout:
    """Return the layout of a table whose line `first` has an image in these columns."""
    width = len(lines[first][1])
    used = [any(any(cells[n : n + 1]) for _, cells in lines[first:]) for n in range(width)]
    # Lines above it may be data too, whose files are missing.
    while first and any(map(_has_suffix, lines[first - 1][1][columns[0] : columns[0] + 1])):
        first -= 1
    above = [n for n in range(first) if sum(map(bool, lines[n][1])) >= min(2, sum(used))]
    known = [n for n in above if find_column(lines[n][1], (*IMAGE, *LABEL)) is not None]
    if above and (known or len(lines[above[-1]][1]) == width):
        number, headers = lines[(known or above)[-1]]
        headers, start = headers + [""] * (columns[-1] + 1 - len(headers)), number + 1
    elif file.name == "val_annotations.txt":
        headers, start = _TINY_IMAGENET, lines[first][0]
    else:
        headers = [f"column {n + 1}" if is_used else "" for n, is_used in enumerate(used)]
        start = lines[first][0]
    columns = [column for column in columns if column != find_column(headers, LABEL)] or columns
    image = columns[find_column([headers[column] for column in columns], IMAGE) or 0]
    return _Layout(delimiter, headers, start, image)


def _one_hot(layout: _Layout, text: str) -> list[int]:
    """Return the columns that are a class each, if every line has a 1 in just one of them."""
    spare = spare_columns(layout.headers, layout.image)
    if len(spare) < 2 or find_column(layout.headers, LABEL) is not None:
        return []
    wanted = ["0"] * (len(spare) - 1) + ["1"]
    lines = (sorted(class_name(cells[n]) for n in spare) for _, cells in _data(text, layout))
    return spare if all(line == wanted for line in lines) else []


def _label(cells: list[str], column: int | list[int], headers: list[str]) -> str:
    if isinstance(column, list):
        return next(headers[n] for n in column if class_name(cells[n]) == "1")
    if headers[column] == "PredictionString":  # ImageNet's: a class and a box for each object.
        return cells[column].partition(" ")[0]
    return class_name(cells[column])
