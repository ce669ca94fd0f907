"""ompcli.transfer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from ompcli.api.session import Session
from ompcli.core.devices import with_gradients
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import TransferResult
from ompcli.models.selection import parse_path, select_model
from ompcli.store.model import Model, check_alike
from ompcli.store.reorder import reordered
from ompcli.store.resolve import resolve_all


@with_gradients
def transfer(
    source: str | Path | None = None,
    *targets: str | Path,
    source_path: int | str | None = None,
    name: str | Sequence[str] | None = None,
    per_image: str | Path | None = None,
    fail_under: float | str | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[AttackOptions],
) -> TransferResult:
    """Make adversarial images once on a source model, and score them on other models.

    Every image gets all the attack's steps, since one that only just fools the source transfers
    badly. With no target, the source's own paths are scored against each other.

    Args:
        source: The model that is attacked, as for `attack`.
        *targets: The models that are scored. These may be ONNX files too.
        source_path: The source's path, or a mode as for `path`. By default 0, or with no target,
            each path in turn.
        name: The targets' names in tables, in their order.
        per_image: A .csv file for a line per image and row.
        fail_under: A percentage. The result's `gate` says whether every row reaches it.
        report: An .html file for a self-contained report.
        plot: A .png, .svg or .pdf file for the heat map, or for accuracy against radius.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: As for `attack`. `path` applies to the targets that have paths.

    Raises:
        InputError: An option, a model or the data cannot be used, or the models do not match.
    """
    session = Session(
        "transfer",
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
    origin, *others = session.with_classes(resolve_all([source, *targets], options)[0])
    if not targets and not origin.paths:
        raise InputError(f"{origin.name} has no paths to set against each other: name a target")
    data = options["data"] or origin.default_data
    models = list({model.name: model for model in others}.values()) or [origin]
    session.set_names(models)
    check_alike([origin, *models])
    planned = session.plan(origin.protocol)
    specs = [spec.model_copy(update={"keep": "last"}) for spec in planned]
    if thorough := next((s.attack for s in specs if s.attack not in ("fgsm", "pgd")), None):
        raise InputError(
            f"--{thorough} stops at the first wrong answer, so its images transfer badly: use --pgd"
        )
    usual = 0 if targets else "each"
    attacked = parse_path(usual if source_path is None else source_path, origin)
    paths = [parse_path(options["path"], model, lenient=True) for model in models]
    session.guard([origin, *models], data)
    split = session.load(origin, data, [origin, *(m for m in models if m is not origin)])
    sources, scored = select_model(origin, attacked, split, options), {}
    if fault := sources.why_no_gradients:
        raise InputError(f"{origin.name} has no gradients, since {fault}: name it as a target")
    for model, path in zip(models, paths, strict=True):
        if model is origin and path == attacked:
            scored[model.name] = sources.whole
            continue
        scored[model.name] = select_model(reordered(model, origin), path, split, options).whole
    progress(Note(f"Source: {origin.describe()}"))
    if split.files and any(_crop(model) != _crop(origin) for model in models):
        progress(Note("A target crops photos in its own way, and here gets the source's pixels"))

    outcomes = session.evaluate(origin.name, sources, split, specs, scored=scored)
    chosen_path = [] if source_path is None else ["--source-path", str(source_path)]
    return session.finish(TransferResult, outcomes, [origin.name, *map(str, targets), *chosen_path])


def _crop(model: Model) -> dict[str, object]:
    return model.config.preprocessing.model_dump(include={"crop", "crop_mode", "interpolation"})
