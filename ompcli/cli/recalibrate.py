from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


@flags.with_data_flags
def recalibrate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="An imported OMP-a or -b model.", metavar="MODEL")],
    out: Annotated[
        str | None, option("The new model folder. Default: one in runs/.", metavar="DIR")
    ] = None,
) -> None:
    """Give each path of an OMP model its own BatchNorm statistics."""
    run("recalibrate", context.params)
