"""ompcli.study_bound: the slides' bound against the measured gap, as the radius grows."""

import math
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from ompcli.api.labels import input_files, with_classes
from ompcli.attacks.planning import default_pgd
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.errors import InputError
from ompcli.core.files import output_path
from ompcli.core.options import LabelOptions, complete
from ompcli.core.outputs import Guard
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.radius import Radii, parse_radii
from ompcli.core.results import BoundPoint, BoundStudy
from ompcli.data.split import Split
from ompcli.evaluation.clean import chances, chunks
from ompcli.evaluation.runner import attack_once
from ompcli.models.noisy import NoisyModel
from ompcli.models.selection import select
from ompcli.report.marks import is_plot
from ompcli.report.outputs import PLOT_KINDS, write_figure
from ompcli.report.studies import bound_figure
from ompcli.store.resolve import resolve

_DRAWS = 1000


@with_gradients
def study_bound(
    model: str | Path | None = None,
    *,
    pgd: Radii = "0,0.1/255,0.25/255,0.5/255,1/255,2/255,4/255,8/255",
    out: str | Path = "bound.png",
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[LabelOptions],
) -> BoundStudy:
    """Plot the accuracy that a WCA model loses to PGD beside the slides' bound on that loss.

    Args:
        model: A WCA model, as for `attack`. Of several paths, the first is taken.
        pgd: The Linf radii.
        out: A .png, .svg or .pdf file.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit` (500 by default), `labels`, `classes`, `batch_size`, `device`
            and `seed`.
    """
    options = complete(LabelOptions, options)
    radii, file = sorted(parse_radii(pgd)), output_path(out, *PLOT_KINDS)
    (loaded,) = with_classes([resolve(model)], options)
    guard = Guard(input_files([loaded], options["data"], options), overwrite)
    guard.check_file(file, "--out", is_plot)
    noisy = select(loaded.net, 0, pick_device(options["device"]), options["batch_size"]).whole.model
    if not isinstance(noisy, NoisyModel):
        raise InputError(f"{loaded.name} has no noise: name a WCA model, such as sample-wca")
    limit, labels = options["limit"] or 500, options["labels"]
    split = loaded.load_data(
        options["data"], "test", limit, options["seed"], options["pixel_max"], labels=labels
    )
    progress(Note(f"Model: {loaded.describe()}"))
    points = []
    for done, eps in enumerate(radii):
        progress(Advance("attacking", done, len(radii)))
        points.append(bound_point(noisy, split, eps, options["seed"]))
    write_figure(bound_figure(loaded.stem, points), file)
    return BoundStudy(model=loaded.name, n=len(split), points=points, file=file)


def bound_point(noisy: NoisyModel, split: Split, eps: float, seed: int) -> BoundPoint:
    """Return the measured gap and its bound at one radius, as means over the images."""
    # Every step on every image: stopping early would understate how far the logits can move.
    spec, gaps, bounds = default_pgd(eps).model_copy(update={"keep": "last"}), [], []
    for _, chunk in chunks(noisy, split):
        found = attack_once(noisy, chunk, spec, seed)
        before, after = found.clean_logits, found.logits
        clean, robust = (
            chances(noisy, chunk, found.images, logits, seed, _DRAWS) for logits in (before, after)
        )
        gaps.append((clean - robust)[0])
        bounds.append(_bound(after[0] - before[0], chunk.labels, noisy.deviations[0]))
    gap, bound = (torch.cat(parts).mean().item() for parts in (gaps, bounds))
    return BoundPoint(eps=eps, gap=gap, bound=bound)


def _bound(change: Tensor, labels: Tensor, deviations: Tensor) -> Tensor:
    """Eq. 2 for the true class against each other, with w = w_y - w_j, summed and capped at 1."""
    lost = (change - change.gather(1, labels[:, None])).clamp_min(0)
    return (lost / (math.sqrt(2 * math.pi) * deviations[labels])).sum(1).clamp_max(1)
