"""Which of a model's classes a folder's name, or an array's label, stands for."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ompcli.core.errors import InputError

_UNSAFE = re.compile(
    r'^\.|[. ]$|^$|[/\\:*?"<>|\x00-\x1f\x7f-\x9f]'
    r"|^(?=__MACOSX|(?i:con|prn|aux|nul|com\d|lpt\d)$)"
)
"""What some file system refuses in a name, or what would hide a folder."""
_LONGEST_FOLDER = 200


def numbered_classes(count: int) -> tuple[str, ...]:
    """Return the names of classes that have none."""
    return tuple(str(label) for label in range(count))


def class_numbers(names: Iterable[str]) -> list[int] | None:
    """Return the numbers that the names spell, as 7 and 007 do, if every one spells a number."""
    names = list(names)
    if not all(re.fullmatch(r"[0-9]{1,18}", name) for name in names):
        return None
    return [int(name) for name in names]


def sorted_classes(names: Iterable[str], data: str) -> tuple[str, ...]:
    """Return the classes that these folder names make: in the order of numbers, if all are."""
    classes = sorted(set(names))
    if (numbers := class_numbers(classes)) is None:
        return tuple(classes)
    number, count = Counter(numbers).most_common(1)[0]
    if count > 1:
        raise InputError(f"{data} has {count} folders for the number {number}: merge them")
    return tuple(sorted(classes, key=int))


def class_order(classes: tuple[str, ...], reference: tuple[str, ...]) -> list[int] | None:
    """Return where each class of `reference` is among `classes`. None: they are other classes.

    Beside names, the numbers from 0 stand for places.
    """
    if classes == reference or (_is_imagenet(classes) and _is_imagenet(reference)):
        return list(range(len(classes)))
    numbers = class_numbers(classes), class_numbers(reference)
    ours: Sequence[object] = classes
    theirs: Sequence[object] = reference
    if any(numbers):
        ours, theirs = numbers[0] or range(len(classes)), numbers[1] or range(len(reference))
    places = {key: place for place, key in enumerate(ours)}
    if len(places) != len(ours) or len(ours) != len(theirs) or places.keys() != set(theirs):
        return None
    return [places[key] for key in theirs]


@functools.cache
def _imagenet() -> list[list[str]]:
    """Return each ImageNet class's WordNet id, then its names."""
    lines = Path(__file__).with_name("imagenet.txt").read_text("ascii").splitlines()
    return [line.split(",") for line in lines]


def imagenet_classes() -> tuple[str, ...]:
    return tuple(names[1] for names in _imagenet())


def folder_names(classes: tuple[str, ...]) -> list[str]:
    """Return a folder's name for each class: apart on any file system, and read back as it."""
    names = [_safe(name) for name in classes]
    while True:
        counts = Counter(name.casefold() for name in names)
        if len(counts) == len(names):
            return names
        names = [
            f"{name}-{label}" if counts[name.casefold()] > 1 else name
            for label, name in enumerate(names)
        ]


def labels_by_name(
    names: list[str], classes: tuple[str, ...], data: str, kind: str = "folder"
) -> torch.Tensor:
    """Return the classes of these names: by exact name, a looser one, or number."""
    found = _matches(list(dict.fromkeys(names)), classes)
    for name, labels in found.items():
        if not labels:
            mend = "rename it, or give the model's class names with --classes FILE"
            if is_unnamed(classes):
                mend = (
                    "number them from 0, or name the model's classes in order with --classes "
                    "FILE or a `classes` attribute"
                )
            raise InputError(
                f"{data} has a {kind} '{name}' that is none of the model's "
                f"{some_classes(classes)}: {mend}"
            )
        if len(labels) > 1:
            raise InputError(
                f"{data} has a {kind} '{name}' that fits {len(labels)} of the model's classes: "
                "give it one's exact name, or for ImageNet its id, such as n01440764"
            )
    places = {name: min(labels) for name, labels in found.items()}
    return torch.tensor([places[name] for name in names])


def is_unnamed(classes: tuple[str, ...]) -> bool:
    return classes == numbered_classes(len(classes))


def assumed_order(
    classes: tuple[str, ...], names: Iterable[str], stated: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Return the data's classes in the order of a model's, where their names do not settle it.

    That is the order that the data `stated`, or for a model without names, ImageFolder's.
    """
    own = stated or tuple(sorted(set(names)))
    found = _matches(own, classes)
    if len(own) != len(classes) or all(len(labels) == 1 for labels in found.values()):
        return None
    if stated:
        fitting = [place in found[name] for place, name in enumerate(own) if found[name]]
        return own if is_unnamed(classes) or (fitting and all(fitting)) else None
    # Of folders 1 to 12, a model may hold 10 in the second place or in the tenth.
    numbers = class_numbers(own) or []
    return own if is_unnamed(classes) and numbers == sorted(numbers) else None


def _matches(names: Sequence[str], classes: tuple[str, ...]) -> dict[str, set[int]]:
    exact, loose = defaultdict(set), defaultdict(set)
    for label, (name, folder) in enumerate(zip(classes, folder_names(classes), strict=True)):
        exact[name].add(label)
        exact[folder].add(label)
        loose[_loosely(name)].add(label)
    if _is_imagenet(classes):
        for label, aliases in enumerate(_imagenet()):
            for alias in (*aliases, ", ".join(aliases[1:])):
                loose[_loosely(alias)].add(label)
    if class_numbers(names) and not any(name.isdecimal() for name in classes):
        for label in range(len(classes)):
            loose[str(label)].add(label)
    return {name: exact.get(name) or loose[_loosely(name)] for name in names}


def _is_imagenet(classes: tuple[str, ...]) -> bool:
    """Whether these are ImageNet's, in any library's spelling. 1,000 unnamed outputs may be."""
    if len(classes) != 1000:
        return False
    alike = sum(
        any(_loosely(alias) in _loosely(name) for alias in aliases)
        for name, aliases in zip(classes, _imagenet(), strict=True)
    )
    return is_unnamed(classes) or alike > 700


def label_places(labels: Sequence[int], classes: tuple[str, ...]) -> dict[int, int] | None:
    """Return the class that each of an array's labels stands for. None: the model lacks one.

    Where classes are named by numbers, a label is such a number, wherever the model holds it.
    """
    numbers = class_numbers(classes) or []
    places = {number: place for place, number in enumerate(numbers)}
    if places.keys() >= set(labels):
        return places
    # Otherwise labels count the classes from 0, which takes an order that is beyond doubt.
    if max(labels) < len(classes) and numbers == sorted(numbers):
        return {label: label for label in labels}
    return None


def some_classes(classes: tuple[str, ...]) -> str:
    more = ", ..." if len(classes) > 3 else ""
    return f"{len(classes)} classes ({', '.join(classes[:3])}{more})"


def _safe(name: str) -> str:
    short = unicodedata.normalize("NFC", name).encode(errors="replace")[:_LONGEST_FOLDER]
    return _UNSAFE.sub("_", short.decode(errors="ignore"))


def _loosely(name: str) -> str:
    if numbers := class_numbers([name]):
        return str(numbers[0])
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()
