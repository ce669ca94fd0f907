"""The command line: each command parses, calls one library function and renders its result.

Nothing here imports torch until a command runs, so that --help is instant.
"""

import io
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from ompcli.cli import (
    attack,
    compare,
    demo,
    export,
    flags,
    inspect,
    recalibrate,
    study,
    train,
    transfer,
    zoo,
)
from ompcli.cli.repeats import refuse_repeats
from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.text import printable

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=flags.TERMS,
)
app.command()(demo.demo)
for command in (
    train.train,
    attack.attack,
    transfer.transfer,
    compare.compare,
    export.export,
    inspect.inspect,
):
    app.command(epilog=flags.TERMS)(command)
app.command(epilog=flags.OMP)(recalibrate.recalibrate)
app.add_typer(zoo.app, name="zoo")
app.add_typer(study.app, name="study")
refuse_repeats(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"ompcli {version('ompcli')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train, attack and export adversarially robust image classifiers."""


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command. Exit with 0, or 2 on bad input, 3 on --fail-under, 130 on Ctrl-C, else 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    # Unwind as for Ctrl-C, so that scratch files go and the terminal is restored.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments = sys.argv[1:] if arguments is None else arguments
    run = typer.main.get_command(app).main
    try:
        status = run(arguments or ["--help"], prog_name="ompcli", standalone_mode=False)
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", error.exit_code)
    except OmpError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if os.environ.get("OMPCLI_DEBUG"):
            raise
        _fail(f"{first_line(error)} ({type(error).__name__}; OMPCLI_DEBUG=1 shows where)", 1)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    # Under torchrun every rank meets the same bad input, and the first reports it.
    if status != 2 or os.environ.get("LOCAL_RANK", "0") == "0":
        typer.echo(f"error: {printable(' '.join(message.splitlines()))}", err=True)
    sys.exit(status)
