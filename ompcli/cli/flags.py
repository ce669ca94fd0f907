"""The flags that commands share. Their values are checked, and defaulted, by the library."""

from typing import Annotated, Any

import typer

DATA = "Data and device"
_TUNING = "Tuning the attack"


def option(text: str, *names: str, metavar: str | None = None, panel: str | None = None) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_MODEL = "A run folder, a zoo name or an OMP authors' .pth file. Default: the last run."
ModelArgument = Annotated[str | None, typer.Argument(help=_MODEL, metavar="[MODEL]")]

_SETS = (
    "cifar10, cifar100, fashion-mnist, mnist, svhn, sample, a folder of class folders or an .npz."
)
TrainData = Annotated[str | None, option(f"{_SETS} Default: cifar10.", metavar="SET")]
Data = Annotated[str | None, option(f"{_SETS} Default: the model's.", metavar="SET", panel=DATA)]
Limit = Annotated[int | None, option("Use only this many images.", metavar="N", panel=DATA)]
BatchSize = Annotated[int | None, option("Images in a batch.", metavar="N", panel=DATA)]
Device = Annotated[str, option("auto (default), cpu or cuda:N.", metavar="NAME", panel=DATA)]
Seed = Annotated[int | None, option("Default: 0.", metavar="N", panel=DATA)]
Json = Annotated[bool, option("Print one JSON document, and nothing else.", "--json")]

_RADII = "8/255, 0.031, a list (2,4,8/255) or a range (1..12/255)"
Pgd = Annotated[
    list[str] | None,
    option(f"PGD at {_RADII}. Default, if no attack is named: 8/255.", metavar="EPS"),
]
Fgsm = Annotated[list[str] | None, option("FGSM at these radii.", metavar="EPS")]
Norm = Annotated[str | None, option("linf (default) or l2.", metavar="NAME")]
PathMode = Annotated[
    str | None,
    option("A number from 0, each (default), all, random or ensemble.", "--path", metavar="WHICH"),
]
Protocol = Annotated[
    str | None, option("paper or omp: the paper's own, weaker attack.", metavar="NAME")
]
Steps = Annotated[int | None, option("PGD's steps. Default: 20.", metavar="N", panel=_TUNING)]
StepSize = Annotated[
    str | None,
    option("A fixed step. Default: it falls along a cosine.", metavar="EPS", panel=_TUNING),
]
Restarts = Annotated[int | None, option("PGD's runs. Default: 1.", metavar="N", panel=_TUNING)]
Loss = Annotated[str | None, option("margin (default) or ce.", metavar="NAME", panel=_TUNING)]
SplitName = Annotated[str | None, option("test (default) or train.", metavar="PART", panel=DATA)]
