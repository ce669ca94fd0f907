"""ompcli.compare."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from ompcli.api.black_box import feasible
from ompcli.api.gallery import gallery
from ompcli.api.session import Session
from ompcli.attacks.planning import plan_attacks
from ompcli.core.devices import with_gradients
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, given
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import CompareResult, Entry
from ompcli.core.specs import AttackSpec
from ompcli.data import is_folder
from ompcli.data.split import Split
from ompcli.evaluation.paired import differences
from ompcli.evaluation.runner import Outcome, evaluate
from ompcli.evaluation.scores import spread, wilson_interval
from ompcli.models.selection import parse_path, select_model
from ompcli.report.page import Gallery
from ompcli.store.model import Model, check_alike
from ompcli.store.resolve import resolve_all


@with_gradients
def compare(
    *models: str | Path,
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
    session = Session("compare", options, report, plot, overwrite, progress)
    options = session.options
    if not models:
        raise InputError("there is nothing to compare: name two or more models")
    loaded, data = _load(models, options)
    resizes = all(model.config.preprocessing.resizes for model in loaded)
    check_alike(loaded, resized=resizes or bool(data and is_folder(data)))
    papers = sorted({model.protocol for model in loaded})
    specs = list(dict.fromkeys(spec for paper in papers for spec in plan_attacks(options, paper)))
    paths = {model.name: parse_path(options["path"], model, lenient=True) for model in loaded}
    session.guard(loaded, data)
    splits = _splits(session, loaded, data)

    outcomes = {}
    for model in loaded:
        progress(Note(f"Model: {model.describe()}"))
        split = splits[model.name]
        selection = select_model(model, paths[model.name], split, options)
        found = evaluate(
            model.name,
            selection,
            split,
            feasible(specs, model.name, selection, progress),
            options["seed"],
            cache="renew" if fresh else "keep",
            progress=progress,
        )
        count = len(found) // len(specs)
        outcomes[model.name] = {s: found[n * count : (n + 1) * count] for n, s in enumerate(specs)}
    rows = [o.row for by_spec in outcomes.values() for spec in specs for o in by_spec[spec]]
    groups = _seed_groups(loaded)
    entries = [
        entry
        for spec in specs
        for entry in _entries([[outcomes[m.name][spec] for m in group] for group in groups], spec)
    ]

    def pictures(model: Model) -> Gallery:
        own = splits[model.name]
        classifiers = select_model(model, paths[model.name], own, options).attacked[0]
        return gallery(model.name, classifiers.model, classifiers, own, specs[-1], options["seed"])

    return session.finish(
        CompareResult,
        rows,
        split,
        list(outcomes),
        lambda: [pictures(group[0]) for group in groups],
        entries=entries,
    )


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


def _seed_groups(models: Sequence[Model]) -> list[list[Model]]:
    """Group the runs that differ only in seed. A second run of one seed is not a new sample."""
    groups: dict[object, dict[str, Model]] = defaultdict(dict)
    for model in models:
        recipe, seed = _recipe_and_seed(model)
        groups[model.name if seed in groups[recipe] else recipe][seed] = model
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


def _entries(groups: list[list[list[Outcome]]], spec: AttackSpec) -> list[Entry]:
    """Return an entry per group under one attack, from outcomes by group, run and path."""
    scores = [
        np.array([np.mean([o.scores.numpy() for o in run], axis=0) for run in group])
        for group in groups
    ]
    entries = []
    gaps = [None, *differences(scores[0], scores[1:])]
    for group, runs, gap in zip(groups, scores, gaps, strict=True):
        rows = [outcome.row for run in group for outcome in run]
        names, robust = [run[0].row.model for run in group], float(runs.mean())
        entries.append(
            Entry(
                name=names[0] if len(names) == 1 else f"{_common(names)} ({len(names)} seeds)",
                models=names,
                attack=spec.model_copy(update={"target": rows[0].target}),
                clean_accuracy=statistics.fmean(row.clean_accuracy for row in rows),
                robust_accuracy=robust,
                balanced_robust_accuracy=statistics.fmean(r.balanced_robust_accuracy for r in rows),
                interval=wilson_interval(robust, rows[0].n),
                reliable=all(row.reliable for row in rows),
                over_seeds=spread(runs.mean(1).tolist()) if len(runs) > 1 else None,
                difference=gap,
            )
        )
    return entries


def _common(names: list[str]) -> str:
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    # A shared folder says nothing of the runs in it.
    return f"{prefix if prefix and not prefix.endswith(os.sep) else names[0]}*"
