from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

app = typer.Typer(help="Plot what WCA's noise looks like, and what it bounds.", epilog=flags.WCA)

Out = Annotated[
    str | None, option("A .png, .svg or .pdf file. Default: STUDY.png.", metavar="FILE")
]


@app.command(epilog=flags.WCA)
@flags.with_label_flags
def noise(
    context: typer.Context,
    model: flags.ModelArgument = None,
    out: Out = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Isotropic against anisotropic noise, in 2-D, on a model's features."""
    run("study_noise", context.params)


@app.command(epilog=flags.WCA)
@flags.with_label_flags
def bound(
    context: typer.Context,
    model: flags.ModelArgument = None,
    pgd: Annotated[
        str | None, option("The radii. Default: eight, from 0 to 8/255.", metavar="EPS")
    ] = None,
    out: Out = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """The accuracy that a WCA model loses to PGD, beside its theoretical bound."""
    run("study_bound", context.params)
