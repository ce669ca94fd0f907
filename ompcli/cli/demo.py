import typer

from ompcli.cli import flags
from ompcli.cli.output import run


def demo(
    context: typer.Context,
    device: flags.Device = None,
    seed: flags.Seed = None,
    json: flags.Json = False,
) -> None:
    """Train, attack and export a small model: offline, in about a minute."""
    run("demo", context.params)
