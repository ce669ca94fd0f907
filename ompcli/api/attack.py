"""ompcli.attack."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from ompcli.api.black_box import feasible, through_source
from ompcli.api.saving import ImageFiles
from ompcli.api.session import Session
from ompcli.core import distributed
from ompcli.core.devices import with_gradients
from ompcli.core.options import AttackOptions
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import AttackResult
from ompcli.models.selection import parse_path, select_model
from ompcli.store.model import OnnxModel
from ompcli.store.resolve import find_source, resolve_any


@with_gradients
def attack(
    model: str | Path | None = None,
    *,
    save_adv: str | Path | None = None,
    save_png: str | Path | None = None,
    name: str | Sequence[str] | None = None,
    per_image: str | Path | None = None,
    fail_under: float | str | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """Measure a model's accuracy under FGSM, PGD, the audit or AutoAttack.

    Args:
        model: A model folder, a zoo name, hf://owner/repo, one of the OMP authors' .pth files, an
            .onnx file, file.py:Class, or another form of MODEL. None is the last run
            started from the working folder, or the zoo's sample model if there is none.
        save_adv: An .npz file for the adversarial images. Several rows get a suffixed file each.
        save_png: A new folder for them as PNG files. They are then scored after rounding.
        name: The model's name in tables.
        per_image: A .csv file for a line per image and row.
        fail_under: A percentage. The result's `gate` says whether every row reaches it.
        report: An .html file for a self-contained report.
        plot: A .png, .svg or .pdf file for accuracy against radius.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: The command's options, as `ompcli.core.options.AttackOptions` lists them, such as
            `audit="8/255"`, `fgsm=[0.01, 0.02]`, `path="random"`, `protocol="paper"`, `limit=1000`.

    Returns:
        A row per attack, radius and path, and their spread over paths.

    Raises:
        InputError: An option, the model or the data cannot be used.
    """
    session = Session(
        "attack",
        options,
        progress,
        name=name,
        per_image=per_image,
        fail_under=fail_under,
        report=report,
        plot=plot,
        overwrite=overwrite,
    )
    options, saved = session.options, ImageFiles(save_adv, save_png)
    data = options["data"]
    loaded = resolve_any(model, data, options["split"], options["image_size"], options)
    (loaded,) = session.with_classes([loaded])
    session.set_names([loaded])
    specs = session.plan(loaded.protocol, "audit" if isinstance(loaded, OnnxModel) else "pgd")
    specs = [spec.model_copy(update={"eight_bit": save_png is not None}) for spec in specs]
    path = parse_path(options["path"], loaded)
    source = find_source(loaded) if isinstance(loaded, OnnxModel) else None
    if source:
        (source,) = session.with_classes([source])
    guard = session.guard([loaded, source or loaded], data)
    split = session.load(source or loaded, data, [loaded])
    attacked, selection, scored = loaded.name, select_model(loaded, path, split, options), None
    specs = feasible(specs, attacked, selection, progress, has_source=source is not None)
    if isinstance(loaded, OnnxModel) and source and selection.why_no_gradients:
        attacked, selection, scored = through_source(loaded, source, selection)
    paths = [
        path
        for classifiers in (scored.values() if scored else selection.attacked)
        for path in classifiers.paths
    ]
    saved.check(guard, split, specs, paths)
    progress(Note(f"Model: {loaded.describe()}"))

    outcomes = session.evaluate(
        attacked, selection, split, specs, scored=scored, keep_images=saved.wanted
    )
    images = saved.write(outcomes, loaded.config.classes) if distributed.is_first() else []
    result = session.finish(AttackResult, outcomes, [loaded.name])
    result.files[:0] = images
    return result
