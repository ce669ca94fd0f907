"""The options of the public functions and of their commands: types, limits, defaults and help."""

import functools
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from ompcli.core import registry
from ompcli.core.errors import InputError, unknown
from ompcli.core.radius import Radii, format_radius
from ompcli.core.specs import DRAWS, SMALLEST_IMAGE, Activation, Augmentation, Loss, Optimiser


class Help(NamedTuple):
    """How --help shows an option. It adds the default itself."""

    text: str
    metavar: str = ""
    """Empty for a switch."""
    panel: str | None = None
    repeats: bool = False


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Side = Annotated[int, Field(ge=SMALLEST_IMAGE, le=4096)]
Share = Annotated[float, Field(ge=0, le=1)]
PerChannel = str | float | Sequence[float]
Unset = Field(default=None)
Off = Field(default=False)

_DATA, _TUNING = "Data and device", "Tuning the attack"
_OWN = "Your own network"
_OMP, _WCA, _RECIPE = "The OMP block", "WCA", "Changing the recipe"
_SETS = (
    "cifar10, cifar100, fashion-mnist, mnist, svhn, sample, a folder, an image, or a .csv, .tsv, "
    ".parquet, .npy or .npz file"
)
Labels = Annotated[
    str | Path | None, Unset, Help("The labels of an .npy file or a flat folder.", "FILE", _DATA)
]


class CommonOptions(TypedDict, total=False):
    """Options of every function that computes. None always stands for the default."""

    data: Annotated[
        str | Path | None,
        Unset,
        Help(f"{_SETS}. Default: the model's, or to train, cifar10.", "SET", _DATA),
    ]
    limit: Annotated[Count | None, Unset, Help("Use only this many images.", "N", _DATA)]
    pixel_max: Annotated[
        Positive | None, Unset, Help("The value of white, such as 4095 for 12 bits.", "N", _DATA)
    ]
    batch_size: Annotated[Count | None, Unset, Help("Images in a batch.", "N", _DATA)]
    device: Annotated[
        str, Field(default="auto"), Help("auto, cpu, cuda:N, or mps (untested).", "NAME", _DATA)
    ]
    seed: Annotated[int, Field(default=0, ge=0, lt=2**63), Help("Fixes every draw.", "N", _DATA)]


class ModelOptions(CommonOptions, total=False):
    """What someone else's network does not say of itself."""

    weights: Annotated[
        str | Path | Sequence[str | Path] | None,
        Unset,
        Help("A checkpoint for file.py:Class or timm:NAME.", "FILE", _OWN, repeats=True),
    ]
    model_arg: Annotated[
        str | Sequence[str] | Mapping[str, Any] | None,
        Unset,
        Help("An argument of the class, such as depth=34.", "NAME=VALUE", _OWN, repeats=True),
    ]
    mean: Annotated[
        PerChannel | None, Unset, Help("To subtract: one number, or one a channel.", "M", _OWN)
    ]
    std: Annotated[PerChannel | None, Unset, Help("To divide by, after that.", "S", _OWN)]
    input_scale: Annotated[
        Positive | None, Unset, Help("255, for a model that takes 0 to 255.", "X", _OWN)
    ]
    image_size: Annotated[Side | None, Unset, Help("The side of its images.", "N", _OWN)]


class LabelOptions(CommonOptions, total=False):
    """What the images, or the model, do not say of the classes."""

    labels: Labels
    classes: Annotated[
        str | Path | None, Unset, Help("The model's class names, one a line.", "FILE", _DATA)
    ]


class ScoringOptions(LabelOptions, ModelOptions, total=False):
    """Options of every function that scores any model."""


class TrainOptions(ModelOptions, total=False):
    arch: Annotated[
        str,
        Field(default="resnet20"),
        Help(
            "resnet18, 20 or 32, preact-resnet18, wrn-DEPTH-WIDTH, vgg11, 13, 16 or 19; a "
            "pretrained timm:NAME, torchvision:NAME or transformers:NAME; file.py:Class; or one "
            "that a package registers.",
            "NAME",
        ),
    ]
    omp: Annotated[
        Literal["a", "b", "c"] | None,
        Unset,
        Help("Orthogonal Multi-Path at the first (a), middle (b) or last (c) layer.", "a|b|c"),
    ]
    wca: Annotated[
        Literal["aniso", "iso"] | None,
        Unset,
        Help("Weight-Covariance Alignment: learned noise, anisotropic or isotropic.", "aniso|iso"),
    ]
    adv: Annotated[
        Literal["auto", "pgd", "nfgsm", "trades", "iaat"] | None,
        Unset,
        Help(
            "Train adversarially. auto picks a recipe for the network and the data; or name the "
            "adversary: nfgsm (one step), pgd, trades or iaat.",
            "NAME",
        ),
    ]
    baseline: Annotated[
        str | None, Unset, Help("A rival defence: pni, adv-bnn, l2p or se-snn.", "NAME")
    ]
    recipe: Annotated[
        Literal["fast", "paper"],
        Field(default="fast"),
        Help("fast, or paper: as the authors ran it.", "NAME"),
    ]
    epochs: Annotated[Count | None, Unset, Help("Default: the recipe's.", "N")]
    paths: Annotated[
        Count,
        Field(default=10, le=1000),
        Help("The number of parallel layers, and so of paths.", "N", _OMP),
    ]
    lambda_: Annotated[
        float,
        Field(default=0.1, ge=0, allow_inf_nan=False),
        Help("The orthogonality penalty's weight.", "X", _OMP),
    ]
    omp_at: Annotated[
        str | None, Unset, Help("Any layer, such as conv5 or block3_1.", "LAYER", _OMP)
    ]
    all_paths: Annotated[bool, Off, Help("Run each image through every path: slower.", "", _OMP)]
    omp_fixed: Annotated[bool, Off, Help("The paths keep their random weights.", "", _OMP)]
    wca_loss: Annotated[
        Literal["slides", "code"],
        Field(default="slides"),
        Help("slides, or code: as the authors' code has it.", "NAME", _WCA),
    ]
    wca_features: Annotated[
        Count | None,
        Field(default=None, le=4096),
        Help("The bottleneck's width. Default: 32, or 256 past 10 classes.", "N", _WCA),
    ]
    from_scratch: Annotated[
        bool, Off, Help("Start a library's network from random weights.", "", _OWN)
    ]
    init: Annotated[
        str | Path | None, Unset, Help("Start from this trained model.", "MODEL", _RECIPE)
    ]
    eps: Annotated[
        str | float | None,
        Unset,
        Help(
            "The radius of --adv, such as l2:0.5. Default: 8/255, or the paper's 0.013.",
            "EPS",
            _RECIPE,
        ),
    ]
    norm: Annotated[
        str, Field(default="linf"), Help("The norm of --adv: linf, l2 or l1.", "NAME", _RECIPE)
    ]
    finish: Annotated[
        Literal["pgd", "trades"] | None,
        Unset,
        Help("pgd or trades, for the last quarter of the epochs.", "NAME", _RECIPE),
    ]
    adv_steps: Annotated[
        Count | None,
        Field(default=None, le=1000),
        Help("Default: 7 for pgd, else 10.", "N", _RECIPE),
    ]
    adv_noise: Annotated[
        float | None,
        Field(default=None, ge=0, le=4),
        Help("N-FGSM's noise, in radii. Default: 2.", "X", _RECIPE),
    ]
    beta: Annotated[
        Positive | None,
        Unset,
        Help("Train on TRADES's loss, with this weight. Default for trades: 6.", "X", _RECIPE),
    ]
    radius_warmup: Annotated[
        Share | None, Unset, Help("The share of the run over which the radius grows.", "X", _RECIPE)
    ]
    awp: Annotated[
        Share | None, Unset, Help("Adversarial weight perturbation, such as 0.005.", "X", _RECIPE)
    ]
    weight_average: Annotated[
        Share | None,
        Unset,
        Help("Average the weights over this share of the steps, such as 0.05.", "X", _RECIPE),
    ]
    weight_decay: Annotated[
        float | None,
        Field(default=None, ge=0, allow_inf_nan=False),
        Help("Default: 5e-4, or with adam and lamb, 0.05.", "X", _RECIPE),
    ]
    freeze: Annotated[bool, Off, Help("Train only the head of a trained network.", "", _RECIPE)]
    optimiser: Annotated[Optimiser | None, Unset, Help("muon, sgd, adam or lamb.", "NAME", _RECIPE)]
    activation: Annotated[Activation | None, Unset, Help("silu or relu.", "NAME", _RECIPE)]
    lr: Annotated[Positive | None, Unset, Help("The peak learning rate.", "X", _RECIPE)]
    augment: Annotated[
        Augmentation | None,
        Unset,
        Help("none, crop, crop-flip, strong or strong-flip.", "NAME", _RECIPE),
    ]
    extra_data: Annotated[
        str | Path | None,
        Unset,
        Help("More labelled images, such as generated ones.", "SET", _DATA),
    ]
    extra_share: Annotated[
        float, Field(default=0.5, gt=0, lt=1), Help("Their share of each batch.", "X", _DATA)
    ]
    precision: Annotated[
        Literal["bfloat16", "float32"] | None,
        Unset,
        Help("bfloat16 or float32. Default: the recipe's.", "NAME", _RECIPE),
    ]
    image_size: Annotated[Side | None, Unset, Help("Resize the images to this side.", "N", _DATA)]
    labels: Labels


class AttackOptions(ScoringOptions, total=False):
    """Besides these, every registered attack is an option that takes its radii."""

    # For type checkers. `core.registry` is what makes an attack an option.
    fgsm: Radii | None
    pgd: Radii | None
    apgd: Radii | None
    audit: Radii | None
    autoattack: Radii | None

    clean: Annotated[bool, Off, Help("Accuracy alone, with no attack.")]
    norm: Annotated[
        str, Field(default="linf"), Help("linf, l2 or l1, for radii that name none.", "NAME")
    ]
    target: Annotated[
        int | str | None, Unset, Help("An image falls only if it is given this class.", "CLASS")
    ]
    path: Annotated[
        int | str,
        Field(default="each"),
        Help(
            "Of an OMP model: a path's number from 0, each (in turn), all (one perturbation for "
            "all), random (one per query) or ensemble (mean logits).",
            "WHICH",
        ),
    ]
    protocol: Annotated[
        Literal["default", "madry", "paper", "omp", "wca"],
        Field(default="default"),
        Help("madry: the literature's PGD. paper, omp or wca: a paper's own, weaker one.", "NAME"),
    ]
    split: Annotated[
        Literal["test", "train"], Field(default="test"), Help("test or train.", "PART", _DATA)
    ]
    effort: Annotated[
        Positive,
        Field(default=1.0, le=1000),
        Help("Scales what the audit may spend.", "X", _TUNING),
    ]
    steps: Annotated[
        Count | None,
        Field(default=None, le=100_000),
        Help("Default: 20 for PGD, 100 for APGD.", "N", _TUNING),
    ]
    step_size: Annotated[
        str | float | None, Unset, Help("A fixed step. Default: a falling one.", "EPS", _TUNING)
    ]
    restarts: Annotated[Count, Field(default=1, le=10_000), Help("The runs of PGD.", "N", _TUNING)]
    loss: Annotated[
        Loss | None, Unset, Help("margin (default), or ce (APGD's default).", "NAME", _TUNING)
    ]
    draws: Annotated[
        Count, Field(default=DRAWS, le=10_000), Help("Of a random model's noise.", "N", _TUNING)
    ]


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
            words += [flag(name)] if value else []
            continue
        if isinstance(value, Mapping):
            value = [f"{key}={item!r}" for key, item in value.items()]
        if name in ("mean", "std") and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        for item in value if isinstance(value, list | tuple) else [value]:
            is_radius = name in ("eps", "step_size", *registry.attacks()) and isinstance(
                item, float
            )
            words += [flag(name), format_radius(item) if is_radius else str(item)]
    return shlex.join(words)


def option_hints(kind: type[CommonOptions]) -> dict[str, Any]:
    """Return each option's annotation, with the registered attacks among `AttackOptions`."""
    hints = get_type_hints(kind, include_extras=True)
    attacks = registry.attacks() if kind is AttackOptions else {}
    for name in (name for name in attacks if get_origin(hints.get(name)) is Annotated):
        raise InputError(f"a package registers an attack as {flag(name)}, which is an option")
    radii = {
        n: Annotated[Radii | None, Unset, Help(a.help, "EPS", repeats=True)]
        for n, a in attacks.items()
    }
    return radii | {name: hint for name, hint in hints.items() if name not in radii}


def complete(kind: type[Options], options: Mapping[str, Any]) -> Options:
    """Return the options, checked, with defaults in place of those not given."""
    hints = option_hints(kind)
    for name in options.keys() - hints.keys():
        raise unknown("option", name, hints)
    try:
        return _adapter(kind.__name__, tuple(hints.items())).validate_python(given(options))
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "literal_error":
            raise unknown(flag(name), fault["input"], _choices(get_args(hints[name])[0])) from None
        reason = fault["msg"].replace("Input", "it")
        raise InputError(f"{flag(name)} cannot be {fault['input']}: {reason}") from None


@functools.cache
def _adapter(name: str, hints: tuple[tuple[str, Any], ...]) -> TypeAdapter[Any]:
    return TypeAdapter(TypedDict(name, dict(hints), total=False))  # type: ignore[operator]


def _choices(hint: object) -> list[str]:
    return [hint] if isinstance(hint, str) else [c for a in get_args(hint) for c in _choices(a)]
