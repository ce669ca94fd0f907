from typing import Annotated

import typer

from ompcli.cli import flags, result_flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


@flags.with_attack_flags
def attack(
    context: typer.Context,
    model: flags.ModelArgument = None,
    save_adv: Annotated[
        str | None, option("Write the adversarial images.", metavar="FILE.npz")
    ] = None,
    save_png: Annotated[
        str | None, option("Write them as PNG files, and score those.", metavar="DIR")
    ] = None,
    name: result_flags.Name = None,
    format: result_flags.Format = None,
    per_image: result_flags.PerImage = None,
    fail_under: result_flags.FailUnder = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Measure a model's accuracy under attack."""
    run("attack", context.params)
