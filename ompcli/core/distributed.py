"""The processes that torchrun started for one command.

Only the command line joins them. A program that calls ompcli from one rank of its own job works
alone, and cannot hang on the others.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from ompcli.core.errors import OmpError

Value = TypeVar("Value")
_joined = False


@contextmanager
def joined() -> Iterator[None]:
    """Work with the other processes of torchrun, if it started this one."""
    global _joined
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    # A rank may wait as long as another's share of an audit takes.
    distributed.init_process_group(backend, timeout=timedelta(days=1))
    _joined = True
    try:
        yield
    finally:
        _joined = False
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if _joined else 1


def rank() -> int:
    return distributed.get_rank() if _joined else 0


def local_rank() -> int | None:
    return int(os.environ.get("LOCAL_RANK", 0)) if _joined else None


def is_first() -> bool:
    """Whether this is the process that writes and prints."""
    return rank() == 0


def sizes(items: int) -> list[int]:
    """Return how many of these items each rank takes."""
    return [(items + count() - 1 - each) // count() for each in range(count())]


def share(items: int) -> slice:
    """Return the run of these items that this rank takes."""
    start = sum(sizes(items)[: rank()])
    return slice(start, start + sizes(items)[rank()])


def gather(value: Value) -> list[Value]:
    """Return every rank's value, in their order."""
    if not _joined:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def from_first(work: Callable[[], Value]) -> Value:
    """Run `work` on the first rank alone, and give all its result or its error."""
    outcome: Any = None
    if is_first():
        try:
            outcome = work()
        except OmpError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, OmpError):
        raise outcome
    return outcome
