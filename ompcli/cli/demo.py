import typer

from ompcli.cli import flags
from ompcli.cli.output import run


@flags.with_device_flags
def demo(context: typer.Context) -> None:
    """Train, attack and export a small model: offline, in about a minute."""
    run("demo", context.params)
