"""From the options to everything that a run needs, checked before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ompcli.archs.libraries import is_foreign
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions, command_line, complete, given
from ompcli.core.specs import ModelConfig
from ompcli.data import check_pixel_max, is_named, load_split
from ompcli.data.holdout import record_files, split_digests
from ompcli.data.named import NAMED
from ompcli.data.split import Split
from ompcli.defences import find_baseline
from ompcli.store.model import AUTHORS, ForeignModel, TorchModel
from ompcli.store.origins import BASE_MODEL, library_origin
from ompcli.store.reorder import reordered_network
from ompcli.store.resolve import resolve
from ompcli.store.runs import RunRecord
from ompcli.store.trainable import (
    Trainable,
    fitted,
    in_its_order,
    load_trainable,
    without_paths,
)
from ompcli.training.auto import picked_options
from ompcli.training.choices import check_together
from ompcli.training.design import design, input_design, own_inputs
from ompcli.training.extra_data import load_extra
from ompcli.training.recipes import Recipe, make_recipe
from ompcli.training.validation import hold_out

_CPU = torch.device("cpu")
_IN_EVERY_RECIPE = ("epochs", "lr", "batch_size", "augment", "optimiser", "weight_decay")


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    recipe: Recipe
    config: ModelConfig
    record: RunRecord
    train: Split
    test: Split
    init: TorchModel | None
    start: Trainable | None
    """The network of --arch, if its config alone does not describe it."""
    fitted: Split
    """`train`, less the validation images."""
    validation: Split | None
    extra: Split | None
    picks: dict[str, Any]
    """The options that were picked for this network and data. Empty in a resumed run."""

    @property
    def repeated(self) -> dict[str, Any]:
        """The options that train this again, even after a default has changed."""
        usual = {name: self.record.settled[name] for name in ("data", "arch", *_IN_EVERY_RECIPE)}
        return usual | self.picks | self.record.options


def settled(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option, with the defaults and the recipe's own values filled in."""
    options = complete(TrainOptions, {"data": "cifar10", **chosen})
    if options["baseline"] and not options["adv"]:
        options["adv"] = find_baseline(options["baseline"]).adversary  # type: ignore[typeddict-item]
    recipe = _recipe(options)
    names = (*_IN_EVERY_RECIPE, "activation", "radius_warmup", "awp", "weight_average")
    filled = {name: getattr(recipe, name) for name in names}
    filled["eps"] = recipe.adversary.eps if recipe.adversary else None
    return {name: value for name, value in (options | filled).items() if name != "device"}


def make_plan(chosen: dict[str, Any], values: dict[str, Any] | None = None) -> Plan:
    """Load the data and describe the model, for options that `canonical` gave.

    A resumed run passes the `values` that it began with, in case a default has changed since.
    """
    check_together(chosen)
    # Such a run reads its data as it began to. Every later one has settled --pixel-max.
    format_2 = values is not None and "pixel_max" not in values
    is_new = values is None
    values = settled(chosen | given(values or {})) | (values or {})
    options = complete(TrainOptions, values)
    data, seed = values["data"], options["seed"]
    init = resolve(options["init"]) if options["init"] else None
    if init and init.config.arch != options["arch"]:
        raise InputError(f"--init {init.name} is a {init.config.arch}: drop --arch, or match it")
    check_pixel_max(data, options["pixel_max"])
    with own_stream(_CPU, seed, 0, 1):
        own = load_trainable(options)
    if own and init:
        raise InputError("--init and --weights both give the first weights: drop one of them")
    is_trained = bool(init) or _is_pretrained(options, own)
    inputs = own_inputs(options, own) if own else input_design(options, init, format_2)
    load = partial(
        load_split,
        data,
        limit=options["limit"],
        seed=seed,
        format_2=format_2,
        labels=options["labels"],
    )
    train = load("train", inputs=inputs)
    start = None
    if own:
        train = in_its_order(train, own)
        with own_stream(_CPU, seed, 0, 2):
            start = fitted(own, inputs, len(train.classes))
        if not start.backbone.head and (options["omp"] or options["omp_at"] or options["wca"]):
            raise InputError(f"{own.name} does not end in a linear layer: drop --omp and --wca")
    if options["freeze"] and not is_trained:
        raise InputError("--freeze needs trained weights: add --init, or name a pretrained --arch")
    if picks := picked_options(options, chosen, train, is_trained) if is_new else {}:
        values = settled(picks | chosen)
        options = complete(TrainOptions, values)
    recipe = _recipe(options)
    # A model is shared, so it holds no path.
    names: dict[str, Any] = {"data": train.name} | without_paths(chosen)
    if init:
        names["init"] = init.stem
    for name in ("labels", "extra_data"):
        if values[name]:
            names[name] = Path(values[name]).name
    command = command_line("train", [], chosen | names)
    made = {"command": command, "images": len(train), "options": values | names}
    if init and init.is_authors:
        made["origin"] = AUTHORS
    if base := _base_model(options, init, start):
        made[BASE_MODEL] = base
    config = design(options, recipe, train, inputs, init)
    config = config.model_copy(update={"arch": names.get("arch", config.arch), "training": made})
    test, extra = load("test", model=config), None
    fitted_on, validation = (train, None) if recipe.as_published else hold_out(train, seed)
    if values["extra_data"]:
        whole_test = load("test", model=config, limit=None) if options["limit"] else test
        extra = load_extra(values["extra_data"], config, [whole_test, *filter(None, [validation])])
        files = record_files(split_digests(extra), config.training_files)
        config = config.model_copy(update={"training_files": files})
    record = RunRecord(
        options=dict(chosen),
        settled=values,
        own_data=None if is_named(data) else Path(data),
        data_digest=train.digest() + (extra.digest() if extra else ""),
    )
    init = init and _in_order(init, config)
    return Plan(
        options,
        recipe,
        config,
        record,
        train,
        test,
        init,
        start,
        fitted_on,
        validation,
        extra,
        picks,
    )


def default_name(chosen: Mapping[str, Any]) -> str:
    values = settled(chosen)
    block = values["omp"] or values["omp_at"]
    parts = [
        Path(values["data"]).stem,
        ("arch" in chosen or values["adv"] != "auto")
        and Path(values["arch"].rpartition(":")[2]).name,
        values["baseline"],
        block and f"omp-{block}",
        values["wca"] and f"wca-{values['wca']}",
        values["adv"],
        values["recipe"] == "paper" and "paper",
        values["seed"] and f"seed{values['seed']}",
    ]
    return "-".join(filter(None, parts))


def _is_pretrained(options: TrainOptions, own: ForeignModel | None) -> bool:
    if own and own.original:
        return own.original.origin is not None
    return is_foreign(options["arch"]) and not options["from_scratch"]


def _base_model(options: TrainOptions, init: TorchModel | None, start: Trainable | None) -> object:
    """Return the `Origin` of the first weights, if they are someone else's."""
    if init and (BASE_MODEL in init.config.training or not is_foreign(options["arch"])):
        return init.config.training.get(BASE_MODEL)
    if start:
        return start.original.origin
    began = init.config.training.get("options") if init else options
    is_fresh = isinstance(began, dict) and began.get("from_scratch")
    return library_origin(options["arch"]) if is_foreign(options["arch"]) and not is_fresh else None


def _in_order(init: TorchModel, config: ModelConfig) -> TorchModel:
    """Return the first weights with their classes in the run's order, so that its head is kept."""
    if init.config.classes == config.classes or sorted(init.config.classes) != sorted(
        config.classes
    ):
        return init
    net = reordered_network(init.net, [init.config.classes.index(name) for name in config.classes])
    return replace(init, net=net, config=init.config.model_copy(update={"classes": config.classes}))


def _recipe(options: TrainOptions) -> Recipe:
    named = NAMED.get(str(options["data"]))
    return make_recipe(options, flips=bool(named and named.flips))
