"""What the columns of a table of images mean, in a text file and in Parquet alike."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.data.listing import choose_split, split_kind

# Each in the order of preference.
IMAGE = (
    "path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename",
    "image", "img", "imageid", "photo", "name", "id",
)  # fmt: skip
LABEL = (
    "truelabel", "groundtruth", "label", "labels", "class", "classname", "labelname", "finelabel",
    "classid", "labelid", "classindex", "classidx", "category", "target", "y", "predictionstring",
)  # fmt: skip
SPLIT = ("split", "set", "subset", "dataset", "datasets", "partition", "usage", "phase")
_ROW_NUMBERS = ("", "unnamed0", "index", "indexlevel0")
_WHOLE = re.compile(r"-?\d+([.,]0{1,2}|([.,]\d+)?[eE]\+?\d{1,2})")
_MISSING = re.compile(r"nan|null|#?n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""What pandas, a database or a spreadsheet writes in place of a value."""


def find_column(headers: Sequence[str], names: Sequence[str]) -> int | None:
    """Return the column with the first of these names, in any case and punctuation."""
    keys = [_key(header) for header in headers]
    return next((keys.index(name) for name in names if name in keys), None)


def spare_columns(headers: Sequence[str], image: int) -> list[int]:
    """Return the columns that could hold labels under a name of the user's own."""
    known = (*IMAGE, *SPLIT, *_ROW_NUMBERS)
    return [n for n, header in enumerate(headers) if n != image and _key(header) not in known]


def label_column(headers: Sequence[str], image: int, file: Path) -> int | None:
    """Return the column of labels. None: the table has no column that could be it."""
    if (named := find_column(headers, LABEL)) is not None:
        if [_key(header) for header in headers].count(_key(headers[named])) > 1:
            raise InputError(f"{file} has two columns called '{headers[named]}': rename one")
        return named
    spare = spare_columns(headers, image)
    if len(spare) > 1:
        raise InputError(
            f"{file} does not say which of {', '.join(headers[n] for n in spare[:6])} holds the "
            "classes: call that column 'label' in the first line"
        )
    return spare[0] if spare else None


def class_name(cell: object) -> str:
    """Return a label as text, or "" for none. A spreadsheet may write 3 as 3.0, 3,00 or 3E+00."""
    text = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    if text.isdecimal():
        return unicodedata.normalize("NFKC", text)
    if _WHOLE.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return "" if _MISSING.fullmatch(text) else text


def check_spellings(names: Iterable[str], file: Path) -> None:
    """Refuse labels such as cat and Cat, which would become two classes. Letters may be."""
    seen: dict[str, str] = {}
    for name in sorted(set(names)):
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(key) > 1 and (other := seen.setdefault(key, name)) != name:
            raise InputError(f"{file} has the labels '{other}' and '{name}': spell a class one way")


def rows_of_part(splits: Sequence[str], part: str, file: Path) -> tuple[list[int], bool]:
    """Return the rows that hold a part, from each row's split, and whether they hold it alone."""
    kinds = {name: split_kind(name) for name in set(splits)}
    kind, is_split = choose_split(set(kinds.values()), part)
    if kind and (odd := [name for name in kinds if not kinds[name]]):
        raise InputError(f"{file} has a split '{min(odd)}': write train, val or test in each row")
    rows = [row for row, name in enumerate(splits) if kinds[name] == kind]
    if not rows:
        raise InputError(f"{file} has no {part} images: add some, or remove its column of splits")
    return rows, is_split


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())
