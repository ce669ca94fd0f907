from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

app = typer.Typer(help="List, fetch and share trained models.", epilog=flags.TERMS)

Name = Annotated[str, typer.Argument(help="An entry of ompcli zoo list.", metavar="NAME")]


@app.command("list")
def list_(context: typer.Context, json: flags.Json = False) -> None:
    """Every entry with its measured figures, those that are ready to use first."""
    run("zoo_list", context.params)


@app.command()
def show(context: typer.Context, name: Name, json: flags.Json = False) -> None:
    """An entry's recipe, size, licence and figures."""
    run("zoo_show", context.params)


@app.command()
def pull(
    context: typer.Context,
    name: Annotated[
        str, typer.Argument(help="An entry, or hf://owner/repo[@revision].", metavar="NAME")
    ],
    json: flags.Json = False,
) -> None:
    """Fetch a model into the cache, and check its hash."""
    run("zoo_pull", context.params)


@app.command()
def push(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A model, or all: every bundled one.", metavar="MODEL")
    ],
    repository: Annotated[
        str, typer.Argument(help="On the Hugging Face Hub. With all: OWNER.", metavar="OWNER/REPO")
    ],
    public: Annotated[
        bool, option("Make a new repository public, or allow one that is.", "--public")
    ] = False,
    overwrite: Annotated[
        bool, option("Replace another model's files there.", "--overwrite")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Upload a model's config, weights and card."""
    run("zoo_push", context.params)


@app.command("import")
def import_(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(help="One of the OMP authors' .pth files.", metavar="FILE")
    ],
    name: Annotated[
        str | None, option("For a file that they did not publish.", "--name", metavar="NAME")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Check and convert a local checkpoint, and keep it under its zoo name."""
    run("zoo_import", context.params)
