"""ompcli.export."""

from pathlib import Path
from typing import Unpack

import torch

from ompcli.devices import pick_device
from ompcli.errors import DataUnavailableError, OmpError
from ompcli.evaluation.scores import accuracy
from ompcli.exporting.graph import to_onnx
from ompcli.files import output_path, replacing
from ompcli.options import CommonOptions, complete
from ompcli.progress import Advance, Note, Progress, silent
from ompcli.results import ExportResult, path_suffix
from ompcli.store.resolve import resolve
from ompcli.targets.frozen import classifier
from ompcli.targets.paths import parse_path, select
from ompcli.targets.runtime import OnnxModule
from ompcli.targets.target import Target

_TOLERANCE = 1e-4
"""Of the largest logit."""


def export(
    model: str | Path | None = None,
    *,
    path: int | str = 0,
    out: str | Path | None = None,
    progress: Progress = silent,
    **options: Unpack[CommonOptions],
) -> ExportResult:
    """Write one path of a model as a single ONNX file, if onnxruntime agrees with torch on it.

    The graph takes `images` (float32, N x C x H x W, in 0 to 1, any N) and gives `logits`.

    Args:
        model: As for `attack`.
        path: A path's number, or "ensemble" for the mean of the paths' logits.
        out: The .onnx file. By default it is named after the model, in the working folder.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit` (1,000 by default), `batch_size`, `device` and `seed`, for the
            check. Where the model's own data cannot be had, it runs on seeded noise.

    Raises:
        InputError: An option, the model or the data cannot be used.
        OmpError: The graph does not give torch's logits. No file is written.
    """
    options = complete(CommonOptions, options)
    device = pick_device(options["device"])
    loaded = resolve(model)
    path = parse_path(path, loaded.net, ["ensemble"])
    label = path if loaded.net.has_paths else None
    file = output_path(out or f"{loaded.stem}{path_suffix(label)}.onnx", ".onnx")
    try:
        split = loaded.load_data(options["data"], "test", options["limit"] or 1000, options["seed"])
        images = split.images()
    except DataUnavailableError:
        if options["data"]:
            raise
        split, generator = None, torch.Generator().manual_seed(options["seed"])
        images = torch.rand(64, *loaded.config.preprocessing.shape, generator=generator)
    progress(Note(f"Model: {loaded.describe()}"))

    progress(Advance("exporting", 0, 2))
    graph = to_onnx(classifier(loaded.net, path), loaded.config, label)
    progress(Advance("exporting", 1, 2))
    runtime = OnnxModule(graph, device, insist=options["device"] != "auto")
    ours = select(loaded.net, path, device, options["batch_size"]).whole.target
    theirs = Target(runtime, device, options["batch_size"])
    images = images.to(device)
    expected, found = ours.logits(images), theirs.logits(images)
    # Batches of 1 and 7 as well, since a size can get baked into a graph.
    gaps = [found - expected] + [theirs.logits(images[:n]) - expected[:, :n] for n in (1, 7)]
    difference = (torch.cat(gaps, 1).abs().max() / expected.abs().max().clamp_min(1e-12)).item()
    if not difference <= _TOLERANCE:
        raise OmpError(
            f"the graph differs from torch by {difference:.1e} of the largest logit, so {file} "
            "was not written: check that the weights are finite, or report this fault"
        )
    with replacing(file) as scratch:
        scratch.write_bytes(graph)
    file_accuracy, torch_accuracy = (
        accuracy(ours.right(logits.cpu(), split.labels)) if split else None
        for logits in (found, expected)
    )
    return ExportResult(
        file=file,
        model=loaded.name,
        path=label,
        bytes=len(graph),
        provider=runtime.provider,
        data=split.name if split else None,
        n=len(images),
        max_difference=difference,
        clean_accuracy=file_accuracy,
        torch_clean_accuracy=torch_accuracy,
    )
