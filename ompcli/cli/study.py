from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

app = typer.Typer(help="Draw the WCA slides' two studies.")

_MODELS = "Models trained with --wca-features 2. Default: train an iso and an aniso one on sample."
Out = Annotated[
    str | None, option("A .png, .svg or .pdf file. Default: STUDY.png.", metavar="FILE")
]


@app.command()
def noise(
    context: typer.Context,
    models: Annotated[list[str] | None, typer.Argument(help=_MODELS, metavar="MODEL")] = None,
    epochs: Annotated[int | None, option("For that training. Default: 8.", metavar="N")] = None,
    out: Out = None,
    json: flags.Json = False,
    data: flags.Data = None,
    limit: flags.Limit = None,
    device: flags.Device = None,
    seed: flags.Seed = None,
) -> None:
    """Isotropic against anisotropic noise, on a 2-D bottleneck."""
    run("study_noise", context.params, "models")


@app.command()
def bound(
    context: typer.Context,
    model: flags.ModelArgument = None,
    pgd: Annotated[
        str | None, option("The radii. Default: eight, from 0 to 8/255.", metavar="EPS")
    ] = None,
    out: Out = None,
    json: flags.Json = False,
    data: flags.Data = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    seed: flags.Seed = None,
) -> None:
    """The bound against the measured gap, as the radius grows."""
    run("study_bound", context.params)
