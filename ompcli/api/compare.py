"""ompcli.compare."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Unpack

from ompcli.api.black_box import feasible
from ompcli.api.session import Session
from ompcli.core.devices import with_gradients
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, given
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import CompareResult
from ompcli.data import is_folder
from ompcli.data.split import Split
from ompcli.models.selection import parse_path, select_model
from ompcli.store.model import Model, check_alike
from ompcli.store.resolve import resolve_all


@with_gradients
def compare(
    *models: str | Path,
    name: str | Sequence[str] | None = None,
    per_image: str | Path | None = None,
    fail_under: float | str | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
    fresh: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[AttackOptions],
) -> CompareResult:
    """Attack several models on the same images, and test each against the first.

    Runs that differ only in seed become one entry. Finished results are kept in the user's cache,
    so adding a model to a comparison costs that model alone.

    Args:
        *models: The models, as for `attack`. The first is the reference.
        name: The models' names in tables, in their order.
        per_image: A .csv file for a line per image and row.
        fail_under: A percentage. The result's `gate` says whether every row reaches it.
        report: An .html file for a self-contained report.
        plot: A .png, .svg or .pdf file for accuracy against radius.
        fresh: Compute every result again, even those that were kept.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: As for `attack`. `path` applies to the models that have paths. With
            `protocol="paper"`, every model meets the protocol of each paper that is represented.

    Raises:
        InputError: An option, a model or the data cannot be used, or the models do not match.
    """
    session = Session(
        "compare",
        options,
        progress,
        name=name,
        per_image=per_image,
        fail_under=fail_under,
        report=report,
        plot=plot,
        overwrite=overwrite,
    )
    options = session.options
    if not models:
        raise InputError("there is nothing to compare: name two or more models")
    loaded, data = _load(models, options)
    loaded = session.with_classes(loaded)
    session.set_names(loaded)
    groups = _seed_groups(loaded, session.names)
    resizes = all(model.config.preprocessing.resizes for model in loaded)
    check_alike(loaded, resized=resizes or bool(data and is_folder(data)))
    papers = sorted({model.protocol for model in loaded})
    specs = list(dict.fromkeys(spec for paper in papers for spec in session.plan(paper)))
    paths = {model.name: parse_path(options["path"], model, lenient=True) for model in loaded}
    session.guard(loaded, data)
    splits = _splits(session, loaded, data)

    outcomes = []
    for model in loaded:
        progress(Note(f"Model: {model.describe()}"))
        split = splits[model.name]
        selection = select_model(model, paths[model.name], split, options)
        cache: Literal["renew", "keep"] = "renew" if fresh else "keep"
        attacks = feasible(specs, model.name, selection, progress)
        outcomes += session.evaluate(model.name, selection, split, attacks, cache=cache)
    return session.finish(CompareResult, outcomes, [model.name for model in loaded], groups)


def _load(
    references: Sequence[str | Path], options: AttackOptions
) -> tuple[list[Model], str | Path | None]:
    """Return the models, and the data that they are compared on."""
    models, data = resolve_all(references, options)
    own = {model.default_data: model.name for model in models if model.default_data}
    if len(own) > 1 and not options["data"]:
        first, second, *_ = own.values()
        raise InputError(f"{first} and {second} were trained on different data: give --data")
    return list({model.name: model for model in models}.values()), data


def _splits(session: Session, models: Sequence[Model], data: str | Path | None) -> dict[str, Split]:
    """Return the same images as each model takes them."""
    loaded, splits = {}, {}
    for model in models:
        key = (str(model.config.preprocessing.before_the_network()), model.config.classes)
        if key not in loaded:
            loaded[key] = session.load(model, data, models)
        splits[model.name] = loaded[key]
    return splits


def _seed_groups(models: Sequence[Model], names: Mapping[str, str]) -> list[list[str]]:
    """Group the runs that differ only in seed. A second run of one seed is not a new sample."""
    groups: dict[tuple[str, str | None], dict[str, str]] = defaultdict(dict)
    for model in models:
        recipe, seed = _recipe_and_seed(model)
        key = (recipe, names.get(model.name))
        groups[(model.name, key[1]) if seed in groups[key] else key][seed] = model.name
    for name, count in Counter(name for _, name in groups if name).items():
        if count > 1:
            raise InputError(f"--name {name} is given to {count} different models: tell them apart")
    return [list(group.values()) for group in groups.values()]


def _recipe_and_seed(model: Model) -> tuple[str, str]:
    options = model.config.training.get("options")
    if not isinstance(options, dict):
        return model.name, ""
    recipe = [
        given(options | {"seed": None}),
        model.config.training.get("images"),
        str(model.own_data),
    ]
    return json.dumps(recipe, sort_keys=True), str(options.get("seed"))
