"""How a job tells its caller what it is doing. Nothing below the command line prints."""

from collections.abc import Callable
from dataclasses import dataclass

from ompcli.core.text import printable


@dataclass(frozen=True)
class Note:
    """A line worth keeping: which model was taken, how an epoch ended."""

    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", printable(self.text))


@dataclass(frozen=True)
class Advance:
    """`done` of a task's `total` units are finished."""

    task: str
    done: float
    total: float


Progress = Callable[[Note | Advance], None]


def silent(event: Note | Advance) -> None:
    """Ignore progress."""
