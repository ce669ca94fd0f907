from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run


def attack(
    context: typer.Context,
    model: flags.ModelArgument = None,
    pgd: flags.Pgd = None,
    fgsm: flags.Fgsm = None,
    norm: flags.Norm = None,
    path: flags.PathMode = None,
    protocol: flags.Protocol = None,
    save_adv: Annotated[
        str | None, option("Write the adversarial images.", metavar="FILE.npz")
    ] = None,
    json: flags.Json = False,
    data: flags.Data = None,
    split: flags.SplitName = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = "auto",
    seed: flags.Seed = None,
    steps: flags.Steps = None,
    step_size: flags.StepSize = None,
    restarts: flags.Restarts = None,
    loss: flags.Loss = None,
) -> None:
    """Measure a model's accuracy under FGSM and PGD."""
    run("attack", context.params)
