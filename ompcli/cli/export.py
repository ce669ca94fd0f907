from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


def export(
    context: typer.Context,
    model: flags.ModelArgument = None,
    path: Annotated[
        str | None, option("A number from 0 (the default), or ensemble.", metavar="WHICH")
    ] = None,
    out: Annotated[
        str | None, option("Default: named after the model, in this folder.", metavar="FILE.onnx")
    ] = None,
    noise: Annotated[
        bool, option("A WCA graph that takes its normal draw as a second input.", "--noise")
    ] = False,
    json: flags.Json = False,
    data: flags.Data = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    seed: flags.Seed = None,
) -> None:
    """Write one path as an ONNX file, checked against torch."""
    run("export", context.params)
