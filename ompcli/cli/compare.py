from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

_MODELS = "The models. Each is tested against the first."


@flags.with_attack_flags
def compare(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(help=_MODELS, metavar="MODEL")],
    format: Annotated[
        str | None, option("table (default), markdown, latex or csv.", metavar="NAME")
    ] = None,
    fresh: Annotated[bool, option("Compute kept results again.", "--fresh")] = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Attack models on the same images, and test whether they differ."""
    run("compare", context.params, "models")
