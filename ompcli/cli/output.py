"""Runs a library function with live progress, and prints its result."""

import gc
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

import ompcli
from ompcli.core.errors import InputError, unknown
from ompcli.core.progress import Advance, Note, silent
from ompcli.core.text import printable_copy

_SHARED_AMONG_RANKS = ("train", "attack", "transfer", "compare")
_QUIET = 30
"""The seconds after which long work in a pipe or a log says how far it is."""


def run(function: str, flags: Mapping[str, Any], *positional: str) -> None:
    """Call `ompcli.<function>` with the flags that were set, and show what it returns.

    `positional` names the flags that it takes by position.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from ompcli.core.results import AttackResult
    from ompcli.report import inspection, zoo  # noqa: F401  # They register with render.
    from ompcli.report.formats import FORMATS
    from ompcli.report.terminal import render
    from ompcli.report.wording import gate_line

    work = _loaded(function)
    under_torchrun, is_first = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    together: AbstractContextManager[None] = nullcontext()
    if under_torchrun and function in _SHARED_AMONG_RANKS:
        from ompcli.core.distributed import joined

        together = joined()
    elif not is_first:
        return
    options = {name: value for name, value in flags.items() if _is_set(value)}
    values = [options.pop(name, ()) for name in positional]
    arguments = [
        item for value in values for item in ([value] if isinstance(value, str) else value)
    ]
    as_json = options.pop("json", False)
    form = options.pop("format", "table")
    if form != "table" and form not in FORMATS:
        raise unknown("--format", form, ["table", *FORMATS])
    if form != "table" and as_json:
        raise InputError("--json and --format both say what to print: give one of them")
    for_people = form == "table" and not as_json
    out, err = (
        Console(file=file, markup=False, highlight=False, emoji=False)
        for file in (sys.stdout, sys.stderr)
    )
    columns = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        "left",
    )
    bar = Progress(
        *columns, console=err, transient=True, redirect_stdout=False, speed_estimate_period=300
    )

    last_line = [time.monotonic()]

    def hide_bar() -> None:
        if bar.live.is_started:
            bar.stop()

    def show(event: Note | Advance) -> None:
        if isinstance(event, Note):
            hide_bar()
            last_line[0] = time.monotonic()
            (out if for_people else err).print(event.text, soft_wrap=True)
        elif err.is_interactive:
            if [task.description for task in bar.tasks] != [event.task]:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(event.task)
            bar.update(bar.task_ids[0], completed=event.done, total=event.total)
            bar.start()
        elif time.monotonic() - last_line[0] > _QUIET and event.done:
            last_line[0] = time.monotonic()
            err.print(f"{event.task}: {event.done / event.total:.0%} done")

    try:
        # Whatever a library prints is no part of the result.
        with redirect_stdout(sys.stderr), nullcontext() if for_people else _muted(), together:
            progress = show if is_first else silent
            result = work(*arguments, progress=progress, **options)
    finally:
        hide_bar()
    if not is_first:
        return
    if as_json:
        document = result.model_dump_json(indent=2, ensure_ascii=True)
        out.file.write(document.replace("\x7f", r"\u007f") + "\n")  # JSON itself lets DEL pass.
    elif form in FORMATS:
        out.file.write(FORMATS[form](printable_copy(result)))
    else:
        out.print(render(printable_copy(result)))
    if isinstance(result, AttackResult) and result.gate:
        (out if for_people and result.gate.passed else err).print(
            printable_copy(gate_line(result.gate)), soft_wrap=True
        )
        if not result.gate.passed:
            sys.exit(3)


def _loaded(function: str) -> Any:
    """Import a function, and keep the collector off what torch brings, now and at the exit."""
    if "torch" in sys.modules:
        return getattr(ompcli, function)
    gc.disable()
    try:
        return getattr(ompcli, function)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _muted() -> Iterator[None]:
    """Send what compiled libraries write to stdout, such as gloo's greeting, to stderr."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ((), [])
