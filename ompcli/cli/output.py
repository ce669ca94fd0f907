"""Runs a library function with live progress, and prints its result."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import ompcli
from ompcli.progress import Advance, Note


def run(function: str, flags: Mapping[str, Any]) -> None:
    """Call `ompcli.<function>` with the flags that were set, and show what it returns."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from ompcli.report.terminal import render

    options = {name: value for name, value in flags.items() if _is_set(value)}
    as_json = options.pop("json", False)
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
    bar = Progress(*columns, console=err, transient=True, speed_estimate_period=300)

    def hide_bar() -> None:
        if bar.live.is_started:
            bar.stop()

    def show(event: Note | Advance) -> None:
        if isinstance(event, Note):
            hide_bar()
            (err if as_json else out).print(event.text, soft_wrap=True)
        elif err.is_interactive:
            if [task.description for task in bar.tasks] != [event.task]:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(event.task)
            bar.update(bar.task_ids[0], completed=event.done, total=event.total)
            bar.start()

    try:
        with redirect_stdout(sys.stderr):  # Whatever a library prints is no part of the result.
            result = getattr(ompcli, function)(progress=show, **options)
    finally:
        hide_bar()
    if as_json:
        out.file.write(result.model_dump_json(indent=2, ensure_ascii=True) + "\n")
    else:
        out.print(render(result))


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value != ()
