from typing import Annotated

import typer

from ompcli.cli import flags, result_flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

_MODELS = "The models. Each is tested against the first."


@flags.with_attack_flags
def compare(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(help=_MODELS, metavar="MODEL")],
    fresh: Annotated[bool, option("Compute kept results again.", "--fresh")] = False,
    name: result_flags.Name = None,
    format: result_flags.Format = None,
    per_image: result_flags.PerImage = None,
    fail_under: result_flags.FailUnder = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Attack models on the same images, and test whether they differ."""
    run("compare", context.params, "models")
