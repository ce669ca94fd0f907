"""The keyword options of the public functions: their types, limits and defaults, stated once."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from ompcli.core.errors import InputError, unknown
from ompcli.core.radius import Radii, format_radius
from ompcli.core.specs import DRAWS, SMALLEST_IMAGE, Activation, Loss, Optimiser

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Side = Annotated[int, Field(ge=SMALLEST_IMAGE, le=4096)]
Unset = Field(default=None)


class CommonOptions(TypedDict, total=False):
    """Options of every function that computes. None always stands for the default."""

    data: Annotated[str | Path | None, Unset]
    """A named set, a folder of class folders or an .npz file."""
    limit: Annotated[Count | None, Unset]
    """Use this many images: the first of a named set, a seeded draw from your own."""
    pixel_max: Annotated[Positive | None, Unset]
    """The value of white in data that does not fill its type, such as 4095 for 12 bits."""
    batch_size: Annotated[Count | None, Unset]
    device: Annotated[str, Field(default="auto")]
    """auto, cpu, cuda or cuda:N."""
    seed: Annotated[int, Field(default=0, ge=0, lt=2**63)]


class TrainOptions(CommonOptions, total=False):
    arch: Annotated[str, Field(default="resnet20")]
    omp: Annotated[Literal["a", "b", "c"] | None, Unset]
    """An OMP block at the first convolution, in the middle, or at the classifier."""
    omp_at: Annotated[str | None, Unset]
    """An OMP block at the layer of this name."""
    paths: Annotated[Count, Field(default=10, le=1000)]
    lambda_: Annotated[float, Field(default=0.1, ge=0, allow_inf_nan=False)]
    """The weight of the orthogonality penalty."""
    all_paths: Annotated[bool, Field(default=False)]
    """As in the paper: independent paths, each of which sees every image."""
    omp_fixed: Annotated[bool, Field(default=False)]
    """The paper's ablation: the paths keep their random weights."""
    wca: Annotated[Literal["aniso", "iso"] | None, Unset]
    wca_loss: Annotated[Literal["slides", "code"], Field(default="slides")]
    wca_features: Annotated[Count | None, Field(default=None, le=4096)]
    """The bottleneck's width: by default 32, or 256 for more than 10 classes."""
    baseline: Annotated[str | None, Unset]
    """pni, adv-bnn, l2p, se-snn, or a defence that an installed package has registered."""
    init: Annotated[str | Path | None, Unset]
    """A trained model to start from. Its architecture and data become the defaults."""
    adv: Annotated[Literal["pgd", "nfgsm", "trades", "iaat"] | None, Unset]
    finish: Annotated[Literal["pgd", "trades"] | None, Unset]
    """A stronger adversary for the last epochs."""
    adv_steps: Annotated[Count | None, Field(default=None, le=1000)]
    """The steps of any adversary but N-FGSM."""
    eps: Annotated[str | float | None, Unset]
    """The Linf radius of adversarial training."""
    recipe: Annotated[Literal["fast", "paper"], Field(default="fast")]
    epochs: Annotated[Count | None, Unset]
    lr: Annotated[Positive | None, Unset]
    optimiser: Annotated[Optimiser | None, Unset]
    activation: Annotated[Activation | None, Unset]
    augment: Annotated[Literal["crop-flip", "crop", "none"] | None, Unset]
    image_size: Annotated[Side | None, Unset]
    """The side that the images are resized and cropped to."""


class AttackOptions(CommonOptions, total=False):
    fgsm: Annotated[Radii | None, Unset]
    pgd: Annotated[Radii | None, Unset]
    apgd: Annotated[Radii | None, Unset]
    audit: Annotated[Radii | None, Unset]
    autoattack: Annotated[Radii | None, Unset]
    norm: Annotated[str, Field(default="linf")]
    path: Annotated[int | str, Field(default="each")]
    """A path's number, or each, all, random or ensemble."""
    protocol: Annotated[Literal["default", "madry", "paper", "omp", "wca"], Field(default="default")]
    target: Annotated[int | str | None, Unset]
    effort: Annotated[Positive, Field(default=1.0, le=1000)]
    steps: Annotated[Count | None, Field(default=None, le=100_000)]
    step_size: Annotated[str | float | None, Unset]
    restarts: Annotated[Count, Field(default=1, le=10_000)]
    loss: Annotated[Loss | None, Unset]
    draws: Annotated[Count, Field(default=DRAWS, le=10_000)]
    """Draws of a random model's noise per image: to score it, and in WCA's protocol to attack."""
    split: Annotated[Literal["test", "train"], Field(default="test")]
    image_size: Annotated[Side | None, Unset]
    """The side of the images that someone else's network gets, if it is not its usual one."""


_RADII = ("eps", "fgsm", "pgd", "audit", "autoattack", "step_size")
Options = TypeVar("Options", bound=CommonOptions)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the caller set."""
    return {name: value for name, value in options.items() if value is not None}


def flag(name: str) -> str:
    """Return an option's spelling on the command line."""
    return "--" + name.rstrip("_").replace("_", "-")


def command_line(command: str, arguments: Sequence[str], options: Mapping[str, Any]) -> str:
    """Return the shell command that does what a call with these options does."""
    words = ["ompcli", command, *arguments]
    for name, value in sorted(given(options).items()):
        if isinstance(value, bool):
            words += [flag(name)] * value
            continue
        for item in value if isinstance(value, list | tuple) else [value]:
            is_radius = name in _RADII and isinstance(item, float)
            words += [flag(name), format_radius(item) if is_radius else str(item)]
    return shlex.join(words)


def complete(kind: type[Options], options: Mapping[str, Any]) -> Options:
    """Return the options, checked, with defaults in place of those not given."""
    hints = get_type_hints(kind)
    for name in options.keys() - hints.keys():
        raise unknown("option", name, hints)
    try:
        return TypeAdapter(kind).validate_python(given(options))
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "literal_error":
            raise unknown(flag(name), fault["input"], _choices(hints[name])) from None
        reason = fault["msg"].replace("Input", "it")
        raise InputError(f"{flag(name)} cannot be {fault['input']}: {reason}") from None


def _choices(hint: object) -> list[str]:
    return [hint] if isinstance(hint, str) else [c for a in get_args(hint) for c in _choices(a)]
