"""The flags that commands share. Their values are checked, and defaulted, by the library."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

DATA = "Data and device"
_TUNING = "Tuning the attack"


def option(text: str, *names: str, metavar: str = "", panel: str | None = None) -> Any:
    """An option without a `metavar` is a switch, which typer would show as taking a <bool>."""
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_MODEL = (
    "A run folder, a zoo name, hf://owner/repo, a .pth or .onnx file, timm:NAME, "
    "torchvision:NAME or file.py:function. Default: the last run."
)
ModelArgument = Annotated[str | None, typer.Argument(help=_MODEL, metavar="MODEL")]

_SETS = (
    "cifar10, cifar100, fashion-mnist, mnist, svhn, sample, a folder of class folders or an .npz."
)
TrainData = Annotated[str | None, option(f"{_SETS} Default: cifar10.", metavar="SET")]
Data = Annotated[str | None, option(f"{_SETS} Default: the model's.", metavar="SET", panel=DATA)]
Limit = Annotated[int | None, option("Use only this many images.", metavar="N", panel=DATA)]
PixelMax = Annotated[
    float | None, option("The value of white, such as 4095 for 12 bits.", metavar="N", panel=DATA)
]
Overwrite = Annotated[bool, option("Replace a file that is not ompcli's output.", "--overwrite")]
BatchSize = Annotated[int | None, option("Images in a batch.", metavar="N", panel=DATA)]
Device = Annotated[str | None, option("auto (default), cpu or cuda:N.", metavar="NAME", panel=DATA)]
Seed = Annotated[int | None, option("Default: 0.", metavar="N", panel=DATA)]
Json = Annotated[bool, option("Print one JSON document, and nothing else.", "--json")]
OneRadius = Annotated[str | None, option("PGD's Linf radius. Default: 8/255.", metavar="EPS")]
_DATA_FLAGS = {
    "data": Data,
    "limit": Limit,
    "pixel_max": PixelMax,
    "batch_size": BatchSize,
    "device": Device,
    "seed": Seed,
}

_RADII = "8/255, 0.031, a list (2,4,8/255) or a range (1..12/255)"
_PATHS = "A number from 0, each (default), all, random or ensemble."
_ATTACK_FLAGS = {
    "pgd": Annotated[
        list[str] | None, option(f"PGD at {_RADII}. Default, with no attack: 8/255.", metavar="EPS")
    ],
    "audit": Annotated[
        list[str] | None,
        option("The figure to trust: AutoAttack's verdict, sooner.", metavar="EPS"),
    ],
    "autoattack": Annotated[list[str] | None, option("The reference AutoAttack.", metavar="EPS")],
    "fgsm": Annotated[list[str] | None, option("FGSM at these radii.", metavar="EPS")],
    "norm": Annotated[str | None, option("linf (default) or l2.", metavar="NAME")],
    "path": Annotated[str | None, option(_PATHS, metavar="WHICH")],
    "protocol": Annotated[
        str | None, option("paper, omp or wca: a paper's own, weaker attack.", metavar="NAME")
    ],
    "report": Annotated[str | None, option("Write a self-contained page.", metavar="FILE.html")],
    "plot": Annotated[str | None, option("Write the plot: .png, .svg or .pdf.", metavar="FILE")],
    **_DATA_FLAGS,
    "split": Annotated[str | None, option("test (default) or train.", metavar="PART", panel=DATA)],
    "image_size": Annotated[
        int | None, option("For someone else's network.", metavar="N", panel=DATA)
    ],
    "steps": Annotated[int | None, option("PGD's steps. Default: 20.", metavar="N", panel=_TUNING)],
    "step_size": Annotated[
        str | None, option("A fixed step. Default: a falling one.", metavar="EPS", panel=_TUNING)
    ],
    "restarts": Annotated[
        int | None, option("PGD's runs. Default: 1.", metavar="N", panel=_TUNING)
    ],
    "loss": Annotated[str | None, option("margin (default) or ce.", metavar="NAME", panel=_TUNING)],
    "draws": Annotated[
        int | None, option("Of a random model's noise. Default: 50.", metavar="N", panel=_TUNING)
    ],
}


def with_flags(flags: dict[str, Any], command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags and --json. It finds their values in its context."""
    own = inspect.signature(command).parameters
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in flags.items()]
    shared.append(inspect.Parameter("json", keyword, default=False, annotation=Json))
    parameters = [*shared, *(parameter.replace(kind=keyword) for parameter in own.values())]

    @functools.wraps(command)
    def extended(**values: Any) -> None:
        command(**{name: values[name] for name in own})

    extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    extended.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return extended


with_attack_flags = functools.partial(with_flags, _ATTACK_FLAGS)
with_data_flags = functools.partial(with_flags, _DATA_FLAGS)
