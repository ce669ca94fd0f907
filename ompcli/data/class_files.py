"""The file of --classes: a name a line, or a table as a spreadsheet saves it."""

import unicodedata
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.files import read_text
from ompcli.data.classes import class_numbers
from ompcli.data.columns import LABEL, find_column
from ompcli.data.tables import table_lines

_NAMES = ("classname", "labelname", "name", "names", "classes", *LABEL)
_PLACES = ("index", "idx", "id", "classid", "labelid", "classindex", "classidx")


def read_classes(file: Path, count: int) -> tuple[str, ...]:
    """Return the names in a model's order. `count`, its classes, tells a header from a name."""
    text = unicodedata.normalize("NFC", read_text(file))
    if file.suffix.lower() in (".csv", ".tsv"):
        rows = _table(text)
    else:  # A name may hold commas, as ImageNet's do.
        rows = [[line.strip()] for line in text.splitlines() if line.strip()]
    headers = [""] * max(map(len, rows), default=1)
    if len(rows) > count and find_column(rows[-count - 1], _NAMES) is not None:
        headers, rows = rows[-count - 1], rows[-count:]
    columns = [["".join(row[n : n + 1]) for row in rows] for n in range(len(headers))]
    filled = {n: column for n, column in enumerate(columns) if all(column)}
    numbers = {n: found for n, column in filled.items() if (found := class_numbers(column))}
    words = [n for n in filled if n not in numbers] or list(filled)
    named = find_column([headers[n] for n in words], _NAMES)
    if named is None and len(words) != 1:
        raise InputError(
            f"{file} does not say which column names the classes: write one name a line, or "
            "call that column 'name'"
        )
    names = filled[column := words[named or 0]]
    # A table that was sorted by name still says which output each class is.
    places = [
        found
        for n, found in numbers.items()
        if n != column and (not headers[n] or find_column([headers[n]], (*_PLACES, *LABEL)) == 0)
    ]
    if places:
        names = [name for _, name in sorted(zip(places[-1], names, strict=True))]
    return tuple(names)


def _table(text: str) -> list[list[str]]:
    """Return the rows, split at the delimiter that the last has. Excel may begin with sep=."""
    readings = [[cells for _, cells in table_lines(text, delimiter)] for delimiter in "\t;,"]
    split = (rows for rows in readings if rows and all(len(row) > 1 for row in rows[-2:]))
    rows = next(split, readings[0])
    return rows[1:] if text.startswith("sep=") else rows
