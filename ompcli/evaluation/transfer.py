"""ompcli.transfer."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from ompcli.attacks.protocols import plan_attacks
from ompcli.data.split import Split
from ompcli.devices import pick_device
from ompcli.errors import InputError
from ompcli.evaluation.evaluate import clean_logits, score_rows
from ompcli.evaluation.judge import judge_attack, pools
from ompcli.evaluation.pictures import gallery
from ompcli.evaluation.scores import summarise
from ompcli.options import AttackOptions, command_line, complete
from ompcli.progress import Advance, Note, Progress, silent
from ompcli.report.outputs import Outputs
from ompcli.results import Row, TransferResult
from ompcli.specs import AttackSpec
from ompcli.store.model import check_alike
from ompcli.store.resolve import resolve, resolve_any
from ompcli.targets.paths import Aim, Selection, parse_path, scorer, select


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
    device, seed, batch_size = (
        pick_device(options["device"]),
        options["seed"],
        options["batch_size"],
    )
    outputs = Outputs(report, plot)
    origin = resolve(source)
    if not targets and not origin.paths:
        raise InputError(f"{origin.name} has no paths to set against each other: name a target")
    models = [resolve_any(target) for target in dict.fromkeys(targets)] or [origin]
    check_alike([origin, *models])
    specs = [s.model_copy(update={"keep": "last"}) for s in plan_attacks(options, origin.protocol)]
    usual = 0 if targets else "each"
    attacked = parse_path(usual if source_path is None else source_path, origin)
    paths = [parse_path(options["path"], model, lenient=True) for model in models]
    split = origin.load_data(options["data"], options["split"], options["limit"], seed)
    insist = options["device"] != "auto"
    scored = {
        model.name: scorer(model, path, device, batch_size, insist)
        for model, path in zip(models, paths, strict=True)
    }
    progress(Note(f"Source: {origin.describe()}"))

    sources = select(origin.net, attacked, device, batch_size)
    rows = list(_transfer(origin.name, sources, scored, split, specs, seed, progress))
    result = TransferResult(results=rows, summary=summarise(rows))
    names = [origin.name, *map(str, targets)]
    result.files += outputs.write(
        result,
        command_line("transfer", names, {"source_path": source_path, **asked}),
        lambda: [
            gallery(name, sources.aims[0].target, aim, split, specs[-1], seed)
            for name, aim in scored.items()
        ],
    )
    return result


def _transfer(
    source: str,
    sources: Selection,
    scored: dict[str, Aim],
    split: Split,
    specs: Sequence[AttackSpec],
    seed: int,
    progress: Progress,
) -> Iterator[Row]:
    clean = {name: clean_logits(aim.target, split, progress) for name, aim in scored.items()}
    known = clean_logits(sources.whole.target, split, progress).chunk(len(sources.aims))
    done, total = 0, len(specs) * len(sources.aims) * len(split)
    for spec in specs:
        for origin, before in zip(sources.aims, known, strict=True):
            started, blind = time.perf_counter(), 0
            after: dict[str, list[Tensor]] = {name: [] for name in scored}
            for rows, pool in pools(origin.target, split):
                progress(Advance("attacking", done + rows.start, total))
                verdict = judge_attack(origin.target, pool, before[:, rows], spec, seed)
                blind += int(verdict.blind.sum())
                for name, aim in scored.items():
                    after[name].append(aim.target.logits(verdict.images).cpu())
            done += len(split)
            fields: dict[str, object] = {
                "source": source,
                "source_path": "all" if len(origin.paths) > 1 else origin.paths[0],
                "mode": "transfer",
                "zero_gradients": blind,
                "seconds": (time.perf_counter() - started)
                / sum(len(a.paths) for a in scored.values()),
            }
            for name, aim in scored.items():
                pair = (clean[name], torch.cat(after[name], 1))
                for row, _ in score_rows(aim, split, pair, spec, seed, fields | {"model": name}):
                    yield row
