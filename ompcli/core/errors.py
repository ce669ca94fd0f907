"""The exceptions that ompcli raises. Each message is one line: the cause and the mend."""

import difflib
import importlib
from collections.abc import Iterable
from textwrap import shorten
from types import ModuleType

from ompcli.core.text import printable


class OmpError(Exception):
    """A job could not be finished. The command line exits with status 1."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(OmpError, ValueError):
    """An option, a model or a data set cannot be used. The command line exits with status 2."""


class DataUnavailableError(InputError):
    """The data is not on this machine and could not be fetched."""


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or nothing if none is near."""
    text = str(name).lower()

    def likeness(choice: str) -> tuple[float, int]:
        same_places = sum(a == b for a, b in zip(text, choice, strict=False))
        return difflib.SequenceMatcher(None, text, choice).ratio(), same_places

    nearest = max(choices, key=likeness)
    return f"did you mean {nearest}? " if likeness(nearest)[0] >= 0.6 else ""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among the choices, with the nearest that is."""
    names = list(choices)
    hint = did_you_mean(name, names)
    return InputError(f"unknown {kind} '{name}': {hint}Choose from {', '.join(names)}")


def first_line(error: BaseException) -> str:
    """Return a library's error as a phrase that fits in a one-line message."""
    lines = [line.strip() for line in str(error).strip().splitlines()]
    if not lines:
        return type(error).__name__
    if "TorchScript interpreter" in lines[0]:  # The cause follows a traceback.
        return lines[-1]
    # A line that ends in a colon only announces the cause.
    return shorten(" ".join(lines), 400, placeholder=" ...") if lines[0][-1] == ":" else lines[0]


def needing(module: str, extra: str) -> ModuleType:
    """Import a library that one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}, of ompcli's {extra} extra: pip install {module}"
        ) from None
