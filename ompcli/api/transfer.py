"""ompcli.transfer."""

from pathlib import Path
from typing import Unpack

from ompcli.api.gallery import gallery
from ompcli.attacks.planning import plan_attacks
from ompcli.core import distributed
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, command_line, complete
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import TransferResult
from ompcli.evaluation.runner import evaluate
from ompcli.evaluation.scores import summarise
from ompcli.models.selection import parse_path, select_model
from ompcli.report.outputs import Outputs
from ompcli.store.model import OnnxModel, check_alike
from ompcli.store.resolve import resolve_any


@with_gradients
def transfer(
    source: str | Path | None = None,
    *targets: str | Path,
    source_path: int | str | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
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
        report: An .html file for a self-contained report.
        plot: A .png, .svg or .pdf file for the heat map, or for accuracy against radius.
        progress: Called with each `Note` and `Advance`.
        **options: As for `attack`. `path` applies to the targets that have paths.

    Raises:
        InputError: An option, a model or the data cannot be used, or the models do not match.
    """
    asked, options = options, complete(AttackOptions, options)
    seed, part, size = options["seed"], options["split"], options["image_size"]
    pick_device(options["device"])
    outputs = Outputs(report, plot)
    origin = resolve_any(source, options["data"], part, size)
    if isinstance(origin, OnnxModel):
        raise InputError(f"{origin.name} has no gradients: an ONNX file can only be a target")
    if not targets and not origin.paths:
        raise InputError(f"{origin.name} has no paths to set against each other: name a target")
    data = options["data"] or origin.config.data or origin.own_data
    models = [resolve_any(target, data, part, size) for target in dict.fromkeys(targets)] or [
        origin
    ]
    check_alike([origin, *models])
    specs = [s.model_copy(update={"keep": "last"}) for s in plan_attacks(options, origin.protocol)]
    if thorough := next((spec.attack for spec in specs if spec.is_thorough), None):
        raise InputError(
            f"--{thorough} stops at the first wrong answer, so its images transfer badly: use --pgd"
        )
    usual = 0 if targets else "each"
    attacked = parse_path(usual if source_path is None else source_path, origin)
    paths = [parse_path(options["path"], model, lenient=True) for model in models]
    split = origin.load_data(options["data"], part, options["limit"], seed)
    sources = select_model(origin, attacked, split, options)
    scored = {
        model.name: (
            sources
            if model is origin and path == attacked
            else select_model(model, path, split, options)
        ).whole
        for model, path in zip(models, paths, strict=True)
    }
    progress(Note(f"Source: {origin.describe()}"))

    outcomes = evaluate(origin.name, sources, split, specs, seed, scored=scored, progress=progress)
    rows = [outcome.row for outcome in outcomes]
    result = TransferResult(
        results=rows, summary=summarise(rows), images_per_rank=distributed.sizes(len(split))
    )
    if distributed.is_first():
        result.files = outputs.write(
            result,
            command_line(
                "transfer", [origin.name, *map(str, targets)], {"source_path": source_path, **asked}
            ),
            lambda: [
                gallery(name, sources.aims[0].target, aim, split, specs[-1], seed)
                for name, aim in scored.items()
            ],
        )
    return result
