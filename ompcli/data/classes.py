"""Which class a folder's name stands for."""

import functools
from collections import defaultdict
from pathlib import Path

import torch

from ompcli.core.errors import InputError


def numbered_classes(count: int) -> tuple[str, ...]:
    """Return the names of classes that have none."""
    return tuple(str(label) for label in range(count))


@functools.cache
def _imagenet() -> list[list[str]]:
    """Return each ImageNet class's WordNet id, then its names."""
    lines = Path(__file__).with_name("imagenet.txt").read_text("ascii").splitlines()
    return [line.split(",") for line in lines]


def imagenet_classes() -> tuple[str, ...]:
    return tuple(names[1] for names in _imagenet())


def labels_by_name(names: list[str], classes: tuple[str, ...], data: str) -> torch.Tensor:
    """Return the classes of these folder names: by exact name, or else by a looser one."""
    exact, loose = defaultdict(set), defaultdict(set)
    for label, name in enumerate(classes):
        exact[name].add(label)
        loose[_loosely(name)].add(label)
    # A network with 1,000 unnamed outputs is ImageNet's if its folders are.
    if len(classes) == 1000 and classes in (imagenet_classes(), numbered_classes(1000)):
        for label, aliases in enumerate(_imagenet()):
            for alias in aliases:
                loose[_loosely(alias)].add(label)
    found = {}
    for name in dict.fromkeys(names):
        labels = exact.get(name) or loose.get(_loosely(name))
        if not labels:
            raise InputError(
                f"{data} has a folder '{name}' that is none of the model's "
                f"{some_classes(classes)}: rename or remove it"
            )
        if len(labels) > 1:
            raise InputError(
                f"{data} has a folder '{name}' that fits {len(labels)} of the model's classes: "
                "give it one's exact name, or for ImageNet its id, such as n01440764"
            )
        (found[name],) = labels
    return torch.tensor([found[name] for name in names])


def some_classes(classes: tuple[str, ...]) -> str:
    return f"{len(classes)} classes ({', '.join(classes[:3])}{', ...' * (len(classes) > 3)})"


def _loosely(name: str) -> str:
    return name.casefold().replace("_", " ").strip()
