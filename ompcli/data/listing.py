"""The image files of a data set and their classes, whichever way the data is laid out."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

_SPLITS = {
    "train": "train|training",
    "test": "test|testing",
    "val": "val|valid|validation|validate|eval|evaluation|dev|holdout",
}
"""Each kind of split and its spellings. Evaluation takes val only where there is no test."""
_AFFIX = r"(?:[\W_\d]|seg|sets?|data|images?|imgs?|split)*"


class ImageFile(Protocol):
    """An encoded image: a path, or a cell of a Parquet file. `str` gives its name."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class Listing:
    files: Sequence[ImageFile]
    names: list[str] | None
    """Each file's class. None: there are no labels."""
    is_split: bool = False
    """Whether the files are the part that was asked for. If not, both parts come from them."""
    left_out: dict[str, int] = field(default_factory=dict)
    other_names: Collection[str] = ()
    """The classes of the data's other parts."""
    class_order: tuple[str, ...] = ()
    """The classes in the data's own order, if it states one."""
    table: Path | None = None
    """The file that holds the labels."""
    spellings: Sequence[str] = ()
    """The files as that table spells them."""


def split_kind(name: str) -> str | None:
    """Return train, test or val for a name such as Training, test_set or seg_train."""
    for kind, words in _SPLITS.items():
        if re.fullmatch(f"{_AFFIX}(?:{words}){_AFFIX}", name.lower()):
            return kind
    return None


def is_plain_split(name: str, kind: str) -> bool:
    return bool(re.fullmatch(_SPLITS[kind], name.lower()))


def mentioned_split(name: str) -> str | None:
    """Return the kind of split that is a word of a name such as cifar10_train or FruitsTest."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next(filter(None, map(split_kind, words)), None)


def choose_split(kinds: Collection[str | None], part: str) -> tuple[str | None, bool]:
    """Return the kind of split that holds a part, and whether it holds that part alone."""
    test = next((kind for kind in ("test", "val") if kind in kinds), None)
    if test:
        return "train" if part == "train" else test, True
    return "train" if "train" in kinds else None, False
