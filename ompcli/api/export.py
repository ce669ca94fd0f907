"""ompcli.export."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor, nn

from ompcli.api.labels import input_files, with_classes
from ompcli.api.notes import chance_notes, data_notes
from ompcli.attacks.planning import default_pgd
from ompcli.core.devices import batch_size_for, exact_float32, pick_device, with_gradients
from ompcli.core.errors import DataUnavailableError, InputError, OmpError
from ompcli.core.files import output_path, write_bytes
from ompcli.core.options import ScoringOptions, complete
from ompcli.core.outputs import Guard
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.radius import parse_radius
from ompcli.core.results import ExportResult, path_suffix
from ompcli.data.split import Split
from ompcli.evaluation.clean import clean_accuracies
from ompcli.evaluation.runner import evaluate
from ompcli.evaluation.scores import accuracy, balanced_accuracy
from ompcli.exporting.graph import WithNoise, check_size, to_onnx, with_metadata
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import largest_difference
from ompcli.models.selection import (
    graph_model,
    noise_factor,
    parse_path,
    plain_module,
    select_model,
)
from ompcli.store.graphs import graph_metadata, is_export
from ompcli.store.model import TorchModel
from ompcli.store.resolve import remember_source, resolve_any
from ompcli.store.runtime import OnnxModule

_TOLERANCE = 1e-4
"""Of the largest logit."""
_NOT_FIGURES = {"file", "model", "path", "bytes", "data"}


@with_gradients
def export(
    model: str | Path | None = None,
    *,
    path: int | str = 0,
    out: str | Path | None = None,
    noise: bool = False,
    pgd: str | float = "8/255",
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[ScoringOptions],
) -> ExportResult:
    """Write one path of a model as a single ONNX file, and score the file in onnxruntime.

    The graph takes `images` (float32, N x C x H x W, in 0 to 1, any N) and gives `logits`.

    Args:
        model: As for `attack`.
        path: A path's number, or "ensemble" for the mean of the paths' logits.
        out: The .onnx file. By default it is named after the model, in the working folder.
        noise: For a WCA model, take its standard normal draw as a second input, `noise`
            (float32, N x features). Otherwise the graph is noise-free.
        pgd: The Linf radius of the PGD whose images, made on the model, the file is scored on.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit` (1,000 by default), `batch_size`, `device` and `seed`, for the
            scoring. Where the model's own data cannot be had, parity is checked on seeded noise.
            Also `labels` and `classes`, whose names go into the file, and `weights`, `mean` and
            the other options of someone else's network.

    Raises:
        InputError: An option, the model or the data cannot be used.
        OmpError: The graph does not give torch's logits. No file is written.
    """
    options, eps = complete(ScoringOptions, options), parse_radius(pgd, "--pgd")
    device, seed = pick_device(options["device"]), options["seed"]
    loaded = resolve_any(model, options["data"], "test", options["image_size"], options)
    (loaded,) = with_classes([loaded], options)
    path = parse_path(path, loaded, ["ensemble"])
    label, module = path if loaded.paths else None, plain_module(loaded, path)
    factor = noise_factor(loaded.net, path) if isinstance(loaded, TorchModel) else None
    if noise and factor is None:
        raise InputError(f"{loaded.name} has no noise to take as an input: drop --noise")
    file = output_path(out or f"{loaded.stem}{path_suffix(label)}{'-noise' * noise}.onnx", ".onnx")
    guard = Guard(input_files([loaded], options["data"], options), overwrite)
    guard.check_file(file, "export", is_export)
    check_size(module, loaded.name, file)
    generator, shape = torch.Generator().manual_seed(seed), loaded.config.preprocessing.shape
    limit, labels = options["limit"] or 1000, options["labels"]
    try:
        split = loaded.load_data(
            options["data"], "test", limit, seed, options["pixel_max"], labels=labels
        )
        found = True
    except DataUnavailableError:
        if options["data"] or labels:
            raise
        pixels, index = torch.rand(64, *shape, generator=generator), torch.arange(64)
        split, found = Split("noise", "test", (), pixels, index, index), False
    source = select_model(loaded, path, split, options, noise=noise) if found else None
    progress(Note(f"Model: {loaded.describe()}"))
    for note in data_notes([loaded], split, options["data"]):
        progress(note)

    draws = []
    if noise and factor is not None:
        module = WithNoise(module, factor[0])
        draws.append(torch.randn(len(split), factor.shape[-1], generator=generator))
    progress(Advance("exporting", 0, 1))
    graph = to_onnx(module, [split[:1].images(), *draws])
    runtime = OnnxModule(graph.SerializeToString(), device, insist=options["device"] != "auto")
    size = min(len(split), options["batch_size"] or batch_size_for(device, shape))
    expected, _ = _logits(module.to(device), split, draws, size, device)
    difference, logits, seconds = _parity(runtime, expected, split, draws, size)
    if not difference <= _TOLERANCE:
        raise OmpError(
            f"the graph differs from torch by {difference:.1e} of the largest logit, so {file} "
            "was not written: check that the weights are finite, and the network not random"
        )
    result = ExportResult(
        file=file,
        model=loaded.name,
        path=label,
        graph="noise-input" if noise else "noise-free" if loaded.is_random else "deterministic",
        provider=runtime.provider,
        data=split.name if found else None,
        n=len(split),
        left_out=dict(split.left_out),
        max_difference=difference,
        images_per_second=len(split) / seconds,
    )
    if source:
        right = AttackedModel.right(logits, split.labels)
        for note in chance_notes(loaded.name, balanced_accuracy(right, split.labels), split):
            progress(note)
        result.clean_accuracy = accuracy(right)
        result.torch_clean_accuracy = accuracy(AttackedModel.right(expected, split.labels))
        on_file = graph_model(runtime, runtime.logit_noise(), split, device, size)
        pgd_alone = [default_pgd(eps)]
        (made,) = evaluate("", source, split, pgd_alone, seed, keep_images=True, progress=progress)
        assert made.images is not None
        # Not as a transfer, which would run the file on the clean images again.
        adversarial = replace(split, pixels=made.images)
        result.eps, (result.robust_accuracy,) = eps, clean_accuracies(on_file, adversarial, seed)
    figures = result.model_dump(exclude=_NOT_FIGURES)
    content = with_metadata(graph, graph_metadata(loaded, label, figures))
    write_bytes(file, content)
    if isinstance(loaded, TorchModel):
        remember_source(loaded)
    return result.model_copy(update={"bytes": len(content)})


def _parity(
    runtime: OnnxModule, expected: Tensor, split: Split, draws: list[Tensor], size: int
) -> tuple[float, Tensor, float]:
    """Return the largest difference over the largest logit, the graph's logits and their time."""
    cpu, few = torch.device("cpu"), []
    # Batches of 1 and 7 as well, since a size can get baked in. They also warm the graph up.
    for count in (1, 7):
        few.append(_logits(runtime, split[:count], [d[:count] for d in draws], count, cpu)[0])
    logits, seconds = _logits(runtime, split, draws, size, cpu)
    wanted = torch.cat([expected, expected[:1], expected[:7]])
    return largest_difference(wanted, torch.cat([logits, *few])), logits, seconds


def _logits(
    module: nn.Module, split: Split, draws: list[Tensor], size: int, device: torch.device
) -> tuple[Tensor, float]:
    parts, seconds = [], 0.0
    for start in range(0, len(split), size):
        rows = slice(start, start + size)
        inputs = (split[rows].images(), *(d[rows] for d in draws))
        batch = [values.to(device, copy=True) for values in inputs]
        started = time.perf_counter()
        with exact_float32():
            parts.append(module(*batch).cpu())
        seconds += time.perf_counter() - started
    return torch.cat(parts), seconds
