"""The forms that MODEL takes, and the options that each of them reads."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ompcli.core.errors import InputError
from ompcli.core.options import flag

SCRIPT = re.compile(r"(.+\.py)(?::([\w.]+))?")
_PREFIXES = ("timm", "torchvision", "transformers", "torchscript", "pt2")
_BUILT = ("script", "timm", "torchvision")
"""The forms that take --weights and --model-arg."""
SILENT = ("script", "torchscript", "pt2", "onnx")
"""The forms that may say neither how to normalise their images, nor what size those have."""
_NORMALISATION = ("mean", "std", "input_scale")
_NO_WEIGHTS = "none"


def form_of(reference: str | Path | None) -> str:
    """Return a reference's form. "folder" is also a zoo name, a repository or an authors' file."""
    if reference is None:
        return "folder"
    prefix, colon, name = str(reference).partition(":")
    if colon and prefix in _PREFIXES:
        is_saved = prefix == "timm" and ("/" in name or Path(name, "config.json").is_file())
        return "timm folder" if is_saved else prefix
    path = Path(reference).expanduser()
    if SCRIPT.fullmatch(str(reference)) and not path.is_dir():
        return "script"
    return "onnx" if path.suffix.lower() == ".onnx" and path.is_file() else "folder"


@dataclass(frozen=True)
class Given:
    """What the user says of one model."""

    weights: str | None = None
    model_arg: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    input_scale: float | None = None
    shared: bool = False
    """Whether it was said of several models, so that one that needs none of it is no fault."""
    to_train: bool = False
    """Whether it is loaded to be trained, so that it may lack a head."""
    from_scratch: bool = False

    @property
    def normalises(self) -> bool:
        return bool(self.mean or self.std or self.input_scale)

    def normalisation(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return a mean and a deviation for each channel, of pixels in 0 to 1."""
        scale, counts = self.input_scale or 1, (1, 3) if channels == 1 else (1, channels)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values and len(values) not in counts:
                raise InputError(
                    f"{flag(name)} has {len(values)} numbers, and the images have {channels} "
                    "channels: give one number, or one for each"
                )
        if max(self.mean, default=0) > scale:
            raise InputError(
                f"--mean reaches {max(self.mean):g}, and pixels reach {scale:g}: "
                "add --input-scale 255, or divide --mean and --std by 255"
            )
        count = max(channels, len(self.mean), len(self.std))
        mean, std = (
            tuple(value / scale for value in values) * (count // len(values))
            for values in (self.mean or (0.0,), self.std or (1.0,))
        )
        return mean, std

    def describe(self) -> list[str]:
        """Return a phrase for each step between pixels in 0 to 1 and the network."""
        scale = [f"pixels in 0 to {self.input_scale:g}"] if self.input_scale else []
        values = {"mean": self.mean, "std": self.std}
        return scale + [f"{k} {','.join(f'{x:g}' for x in v)}" for k, v in values.items() if v]

    def only(self, name: object, *taken: str) -> Self:
        """Return it with these options alone. Refuse any other, which would be ignored."""
        ignored = [n for n in ("weights", "model_arg", *_NORMALISATION) if n not in taken]
        for option in (n for n in ignored if getattr(self, n) and not self.shared):
            holds = "normalisation" if option in _NORMALISATION else "network and weights"
            raise InputError(f"{name} holds its own {holds}: drop {flag(option)}")
        return replace(self, **{n: getattr(Given(), n) for n in ignored})


def given_for(references: Sequence[str | Path | None], options: Mapping[str, Any]) -> list[Given]:
    """Return what the options say of each model.

    Checkpoints go, in order, to the models that take one. A normalisation goes to every model that
    does not hold its own.
    """
    weights, arguments = (
        [str(file) for file in _listed(options.get("weights"))],
        _arguments(options),
    )
    mean, std = _numbers(options, "mean"), _numbers(options, "std")
    common = Given(mean=mean, std=std, input_scale=options.get("input_scale"))
    if len(references) == 1 and len(weights) <= 1:
        return [replace(common, weights=next(iter(weights), None), model_arg=arguments)]
    takers = [place for place, each in enumerate(references) if form_of(each) in _BUILT]
    names = ", ".join(str(references[place]) for place in takers)
    if (weights or arguments) and not takers:
        option = "--weights" if weights else "--model-arg"
        raise InputError(f"{option} is for file.py:Class and timm:NAME, and there is none: drop it")
    if weights and len(weights) != len(takers):
        raise InputError(
            f"it is unclear which model gets which --weights: give one for each of {names}, in "
            f"that order, with '{_NO_WEIGHTS}' for a model that has its own"
        )
    files = {p: file for p, file in zip(takers, weights, strict=False) if file != _NO_WEIGHTS}
    built = list(files) or takers
    if arguments and len({str(references[place]) for place in built}) > 1:
        raise InputError(
            f"it is unclear which of {names} gets --model-arg: write a function that builds each, "
            "and name it as file.py:function"
        )
    silent = [p for p, each in enumerate(references) if p in files or form_of(each) in SILENT]
    if common.normalises and not silent:
        raise InputError(
            "each model holds its own normalisation: drop --mean, --std, --input-scale"
        )
    return [
        replace(
            common if place in silent else Given(),
            weights=files.get(place),
            model_arg=arguments if place in built else {},
            shared=True,
        )
        for place in range(len(references))
    ]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _numbers(options: Mapping[str, Any], name: str) -> tuple[float, ...]:
    value = options.get(name)
    words = re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else _listed(value)
    try:
        numbers = tuple(map(float, words))
        valid = all(math.isfinite(x) and (name == "mean" or x > 0) for x in numbers)
    except ValueError:
        valid = False
    if not valid or (value is not None and not numbers):
        kind = "numbers" if name == "mean" else "positive numbers"
        raise InputError(f"{flag(name)} cannot be '{value}': give {kind}, as in 0.49,0.48,0.45")
    return numbers


def _arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(value := options.get("model_arg"), Mapping):
        return dict(value)
    arguments = {}
    for pair in _listed(value):
        name, equals, text = pair.partition("=")
        if not (equals and name.strip().isidentifier()):
            raise InputError(f"--model-arg cannot be '{pair}': write NAME=VALUE, as in depth=34")
        try:
            is_word = text.lower() in ("true", "false", "none")
            arguments[name.strip()] = ast.literal_eval(text.capitalize() if is_word else text)
        except (ValueError, SyntaxError):
            arguments[name.strip()] = text
    return arguments
