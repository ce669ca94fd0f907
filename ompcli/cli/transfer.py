from typing import Annotated

import typer

from ompcli.cli import flags, result_flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

_TARGETS = "The models to score, ONNX files too. Default: the source's own paths."


@flags.with_attack_flags
def transfer(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="The model to attack.", metavar="SOURCE")],
    targets: Annotated[list[str] | None, typer.Argument(help=_TARGETS, metavar="TARGET")] = None,
    source_path: Annotated[
        str | None,
        option("The path to attack. Default: 0, or each with no target.", metavar="WHICH"),
    ] = None,
    name: result_flags.Name = None,
    per_image: result_flags.PerImage = None,
    fail_under: result_flags.FailUnder = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Make adversarial images on one model, and score them on others."""
    run("transfer", context.params, "source", "targets")
