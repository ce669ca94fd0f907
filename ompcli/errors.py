"""The exceptions that ompcli raises. Each message is one line: the cause and the mend."""

import difflib
from collections.abc import Iterable


class OmpError(Exception):
    """A job could not be finished. The command line exits with status 1."""


class InputError(OmpError, ValueError):
    """An option, a model or a data set cannot be used. The command line exits with status 2."""


class DataUnavailableError(InputError):
    """The data is not on this machine and could not be fetched."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among the choices, with the nearest that is."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]}? " if nearest else ""
    return InputError(f"unknown {kind} '{name}': {hint}Choose from {', '.join(names)}")


def first_line(error: BaseException) -> str:
    """Return a library's error as a phrase that fits in a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
