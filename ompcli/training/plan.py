"""From the options to everything that a run needs, checked before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ompcli.data import is_named, load_split
from ompcli.data.named import NAMED
from ompcli.data.split import Split
from ompcli.defences.base import Defence
from ompcli.defences.omp import Omp, can_start_close, omp_layer
from ompcli.defences.wca import Wca
from ompcli.errors import InputError
from ompcli.options import TrainOptions, command_line, complete, flag, given
from ompcli.radius import parse_radii
from ompcli.specs import SMALLEST_IMAGE, ModelConfig, Preprocessing
from ompcli.store.model import TorchModel
from ompcli.store.resolve import resolve
from ompcli.store.runs import RunRecord
from ompcli.training.recipes import Recipe, make_recipe

_NEEDS = {
    "paths": ("omp", "omp_at"),
    "lambda_": ("omp", "omp_at"),
    "all_paths": ("omp", "omp_at"),
    "wca_loss": ("wca",),
    "wca_features": ("wca",),
    "eps": ("adv",),
}
"""Options that would be ignored without one of these others."""


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    recipe: Recipe
    config: ModelConfig
    record: RunRecord
    train: Split
    test: Split
    init: TorchModel | None


def canonical(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were set and that shape a run, each in one spelling."""
    checked = dict(complete(TrainOptions, options))
    chosen: dict[str, Any] = {name: checked[name] for name in given(options) if name != "device"}
    if "eps" in chosen:
        radii = parse_radii(chosen["eps"])
        if len(radii) != 1:
            raise InputError("--eps takes one radius, such as 8/255")
        chosen["eps"] = radii[0]
    if "init" in chosen:
        init = resolve(chosen["init"])
        inherited = {"arch": init.config.arch, "data": init.config.data or init.own_data}
        chosen = given(inherited) | chosen | {"init": _absolute(chosen["init"])}
    if "data" in chosen and not is_named(chosen["data"]):
        chosen["data"] = _absolute(chosen["data"])
    return chosen


def settled(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option, with the defaults and the recipe's own values filled in."""
    options = complete(TrainOptions, {"data": "cifar10", **chosen})
    recipe = _recipe(options)
    filled = {name: getattr(recipe, name) for name in ("epochs", "lr", "batch_size", "augment")}
    filled["eps"] = recipe.adversary.eps if recipe.adversary else None
    return {name: value for name, value in (options | filled).items() if name != "device"}


def make_plan(chosen: dict[str, Any], values: dict[str, Any] | None = None) -> Plan:
    """Load the data and describe the model, for options that `canonical` gave.

    A resumed run passes the `values` that it began with, in case a default has changed since.
    """
    for name, others in _NEEDS.items():
        if chosen.get(name, False) is not False and not chosen.keys() & others:
            raise InputError(f"{flag(name)} has no effect without {flag(others[0])}: add that")
    if {"omp", "omp_at"} <= chosen.keys():
        raise InputError("--omp and --omp-at both place the block: give one of them")
    values = settled(chosen) | (values or {})
    options = complete(TrainOptions, values)
    recipe, data, seed = _recipe(options), values["data"], options["seed"]
    init = resolve(options["init"]) if options["init"] else None
    if init and init.config.arch != options["arch"]:
        raise InputError(f"--init {init.name} is a {init.config.arch}: drop --arch, or match it")
    train = load_split(
        data, "train", limit=options["limit"], seed=seed, image_size=options["image_size"]
    )
    if len(train.classes) < 2:
        raise InputError(f"{train.name} has one class: a classifier needs at least two")
    names: dict[str, Any] = {"data": train.name}  # A model is shared, so it holds no path.
    if init:
        names["init"] = init.stem
    # Only the OMP authors left their input as it was.
    preprocessing = _preprocessing(train, not recipe.as_published or bool(options["wca"]))
    config = ModelConfig(
        arch=options["arch"],
        classes=train.classes,
        preprocessing=_inherited(preprocessing, init) if init else preprocessing,
        defences=_defences(options, recipe, train),
        data=data if is_named(data) else None,
        training={
            "command": command_line("train", [], chosen | names),
            "images": len(train),
            "options": values | names,
        },
    )
    record = RunRecord(
        options=dict(chosen),
        settled=values,
        own_data=None if is_named(data) else Path(data),
        data_digest=train.digest(),
    )
    test = load_split(data, "test", limit=options["limit"], seed=seed, model=config)
    return Plan(options, recipe, config, record, train, test, init)


def default_name(chosen: Mapping[str, Any]) -> str:
    values = settled(chosen)
    block = values["omp"] or values["omp_at"]
    parts = [
        Path(values["data"]).stem,
        values["arch"],
        block and f"omp-{block}",
        values["wca"] and f"wca-{values['wca']}",
        values["adv"],
        values["recipe"] == "paper" and "paper",
        values["seed"] and f"seed{values['seed']}",
    ]
    return "-".join(filter(None, parts))


def _absolute(reference: str | Path) -> str:
    path = Path(reference).expanduser()
    return str(path.resolve() if path.exists() else reference)


def _recipe(options: TrainOptions) -> Recipe:
    named = NAMED.get(str(options["data"]))
    eps = None if options["eps"] is None else float(options["eps"])
    return make_recipe(options, eps, flips=bool(named and named.flips))


def _defences(options: TrainOptions, recipe: Recipe, train: Split) -> dict[str, dict[str, Any]]:
    defences: dict[str, Defence] = {}
    classes, steps = len(train.classes), recipe.epochs * len(train) // recipe.batch_size
    if options["wca"]:
        defences["wca"] = Wca(
            noise=options["wca"],
            features=options["wca_features"] or (32 if classes <= 10 else 256),
            loss=options["wca_loss"],
            # The noise's own terms then curve by 4/3, which SGD follows at any usual rate.
            trace=None if recipe.as_published else 3.0 * classes,
        )
    if layer := omp_layer(options["arch"], options["omp"]) if options["omp"] else options["omp_at"]:
        defences["omp"] = Omp(
            layer=layer,
            paths=options["paths"],
            weight=options["lambda_"],
            shared_statistics=recipe.as_published,
            close_start=not recipe.all_paths
            and can_start_close(layer, options["lambda_"], recipe.lr, steps),
        )
    return {name: defence.model_dump() for name, defence in defences.items()}


def _inherited(own: Preprocessing, init: TorchModel) -> Preprocessing:
    """Return the normalisation that the inherited weights expect, at the new data's size."""
    theirs = init.config.preprocessing
    if theirs.channels != own.channels:
        raise InputError(
            f"--init {init.name} takes {theirs.channels}-channel images and the data has "
            f"{own.channels}: choose a model or --data that fits"
        )
    return own.model_copy(update={"mean": theirs.mean, "std": theirs.std})


def _preprocessing(split: Split, normalise: bool) -> Preprocessing:
    channels, height, width = split.shape
    if min(height, width) < SMALLEST_IMAGE:
        raise InputError(
            f"{split.name} has images of {height}x{width}: "
            f"resize them to {SMALLEST_IMAGE} pixels or more"
        )
    if not normalise:
        return Preprocessing(channels=channels, height=height, width=width)
    some = split[:: 1 + split.pixels.numel() // 2**24].images()
    std, mean = torch.std_mean(some, (0, 2, 3))
    return Preprocessing(
        channels=channels,
        height=height,
        width=width,
        mean=tuple(round(value, 4) for value in mean.tolist()),
        std=tuple(max(round(value, 4), 0.01) for value in std.tolist()),
    )
