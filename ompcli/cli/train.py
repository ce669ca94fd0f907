from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


@flags.with_train_flags
def train(
    context: typer.Context,
    out: Annotated[
        str | None, option("The run's folder. Default: a new one in runs/.", metavar="DIR")
    ] = None,
    config: Annotated[
        str | None, option("Options from a file. Flags override them.", metavar="FILE.toml")
    ] = None,
    resume: Annotated[bool, option("Go on from the last finished epoch.", "--resume")] = False,
) -> None:
    """Train a classifier, then measure it on clean and attacked images."""
    run("train", context.params)
