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
    if classes == reference:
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


def labels_by_name(names: list[str], classes: tuple[str, ...], data: str) -> torch.Tensor:
    """Return the classes of these folder names: by exact name, a looser one, or number."""
    exact, loose = defaultdict(set), defaultdict(set)
    for label, (name, folder) in enumerate(zip(classes, folder_names(classes), strict=True)):
        exact[name].add(label)
        exact[folder].add(label)
        loose[_loosely(name)].add(label)
    # A network with 1,000 unnamed outputs is ImageNet's if its folders are.
    if len(classes) == 1000 and classes in (imagenet_classes(), numbered_classes(1000)):
        for label, aliases in enumerate(_imagenet()):
            for alias in (*aliases, ", ".join(aliases[1:])):  # The last is transformers' label.
                loose[_loosely(alias)].add(label)
    folders = list(dict.fromkeys(names))
    if class_numbers(folders) and not any(name.isdecimal() for name in classes):
        for label in range(len(classes)):
            loose[str(label)].add(label)
    found = {}
    for name in folders:
        labels = exact.get(name) or loose.get(_loosely(name))
        if not labels:
            unnamed = classes == numbered_classes(len(classes)) and not name.isdecimal()
            mend = "number the folders, or give your module a `classes` attribute"
            raise InputError(
                f"{data} has a folder '{name}' that is none of the model's "
                f"{some_classes(classes)}: {mend if unnamed else 'rename or remove it'}"
            )
        if len(labels) > 1:
            raise InputError(
                f"{data} has a folder '{name}' that fits {len(labels)} of the model's classes: "
                "give it one's exact name, or for ImageNet its id, such as n01440764"
            )
        (found[name],) = labels
    return torch.tensor([found[name] for name in names])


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
    return f"{len(classes)} classes ({', '.join(classes[:3])}{', ...' * (len(classes) > 3)})"


def _safe(name: str) -> str:
    short = unicodedata.normalize("NFC", name).encode(errors="replace")[:_LONGEST_FOLDER]
    return _UNSAFE.sub("_", short.decode(errors="ignore"))


def _loosely(name: str) -> str:
    if numbers := class_numbers([name]):
        return str(numbers[0])
    return name.casefold().replace("_", " ").strip()
