from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


@flags.with_label_flags
def inspect(
    context: typer.Context,
    model: flags.ModelArgument = None,
    path: Annotated[
        str | None, option("The path whose features are followed. Default: 0.", metavar="N")
    ] = None,
    pgd: flags.OneRadius = None,
    source: Annotated[
        str | None, option("Make the adversarial images on this model.", metavar="MODEL")
    ] = None,
    plot: Annotated[
        str | None, option("Draw feature maps: .png, .svg or .pdf.", metavar="FILE")
    ] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Show a model's paths and noise, and what an attack does to its features."""
    run("inspect", context.params)
