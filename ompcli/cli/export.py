from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


@flags.with_model_flags
def export(
    context: typer.Context,
    model: flags.ModelArgument = None,
    path: Annotated[
        str | None,
        option("A path's number (default: 0), or ensemble: their mean logits.", metavar="WHICH"),
    ] = None,
    out: Annotated[
        str | None, option("Default: named after the model, in this folder.", metavar="FILE.onnx")
    ] = None,
    pgd: flags.OneRadius = None,
    noise: Annotated[
        bool, option("A WCA graph that takes its normal draw as a second input.", "--noise")
    ] = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a model, or one of its paths, as an ONNX file, and score the file."""
    run("export", context.params)
