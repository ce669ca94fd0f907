"""The flags that commands share. `core.options` states them, and checks their values."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from ompcli.core.options import (
    AttackOptions,
    CommonOptions,
    LabelOptions,
    ScoringOptions,
    TrainOptions,
    flag,
    option_hints,
)


def option(text: str, *names: str, metavar: str = "", panel: str | None = None) -> Any:
    """An option without a `metavar` is a switch, which typer would show as taking a <bool>."""
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_MODEL = (
    "A model folder, a zoo name, hf://owner/repo, an .onnx file, file.py:Class, file.py:function, "
    "timm:NAME, torchvision:NAME, transformers:NAME, torchscript:FILE or pt2:FILE. Default: the "
    "last run."
)
OMP = (
    "OMP (Orthogonal Multi-Path) replaces one layer of a network with several parallel ones, whose "
    "weights are trained to be orthogonal. A path is the network with one of them: a classifier of "
    "its own, numbered from 0."
)
WCA = (
    "WCA (Weight-Covariance Alignment) adds learned Gaussian noise to the features before the "
    "classifier, and aligns the noise's covariance with the classifier's weights."
)
TERMS = f"{OMP}\n\n{WCA}"
"""What --help ends with, wherever it uses these words."""

ModelArgument = Annotated[str | None, typer.Argument(help=_MODEL, metavar="MODEL")]

Overwrite = Annotated[bool, option("Replace a file that is not ompcli's output.", "--overwrite")]
Json = Annotated[bool, option("Print one JSON document, and nothing else.", "--json")]
OneRadius = Annotated[str | None, option("PGD's Linf radius. Default: 8/255.", metavar="EPS")]


def flags_of(kind: type[CommonOptions]) -> dict[str, Any]:
    """Return a flag for each option. Values stay text, which the library converts and checks."""
    flags = {}
    for name, hint in option_hints(kind).items():
        *_, field, (text, metavar, panel, repeats) = get_args(hint)
        if field.default not in (None, "default") and field.default is not False:
            text += f" Default: {field.default}."
        value = list[str] | None if repeats else str | None if metavar else bool
        flags[name] = Annotated[value, option(text, flag(name), metavar=metavar, panel=panel)]
    return flags


def with_flags(flags: dict[str, Any], command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags and --json. It finds their values in its context."""
    own = inspect.signature(command).parameters
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [
        inspect.Parameter(
            n, keyword, default=False if get_args(a)[0] is bool else None, annotation=a
        )
        for n, a in (flags | {"json": Json}).items()
    ]
    parameters = [*shared, *(parameter.replace(kind=keyword) for parameter in own.values())]

    @functools.wraps(command)
    def extended(**values: Any) -> None:
        command(**{name: values[name] for name in own})

    extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    extended.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return extended


_DATA_FLAGS = flags_of(CommonOptions)
_OUTPUTS = {
    "report": Annotated[str | None, option("Write a self-contained page.", metavar="FILE.html")],
    "plot": Annotated[str | None, option("Write the plot: .png, .svg or .pdf.", metavar="FILE")],
}
with_attack_flags = functools.partial(with_flags, flags_of(AttackOptions) | _OUTPUTS)
with_train_flags = functools.partial(with_flags, flags_of(TrainOptions))
with_model_flags = functools.partial(with_flags, flags_of(ScoringOptions))
with_label_flags = functools.partial(with_flags, flags_of(LabelOptions))
with_data_flags = functools.partial(with_flags, _DATA_FLAGS)
with_device_flags = functools.partial(with_flags, {n: _DATA_FLAGS[n] for n in ("device", "seed")})
