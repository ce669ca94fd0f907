"""ompcli.export."""

from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor, nn

from ompcli.devices import batch_size_for, exact_float32, pick_device
from ompcli.errors import DataUnavailableError, InputError, OmpError
from ompcli.evaluation.scores import accuracy
from ompcli.exporting.graph import WithNoise, to_onnx
from ompcli.files import output_path, replacing
from ompcli.options import CommonOptions, complete
from ompcli.progress import Advance, Note, Progress, silent
from ompcli.results import ExportResult, path_suffix
from ompcli.store.graphs import graph_metadata
from ompcli.store.resolve import resolve
from ompcli.targets.frozen import classifier
from ompcli.targets.paths import noise_factor, parse_path
from ompcli.targets.runtime import OnnxModule
from ompcli.targets.target import Target

_TOLERANCE = 1e-4
"""Of the largest logit."""


def export(
    model: str | Path | None = None,
    *,
    path: int | str = 0,
    out: str | Path | None = None,
    noise: bool = False,
    progress: Progress = silent,
    **options: Unpack[CommonOptions],
) -> ExportResult:
    """Write one path of a model as a single ONNX file, if onnxruntime agrees with torch on it.

    The graph takes `images` (float32, N x C x H x W, in 0 to 1, any N) and gives `logits`.

    Args:
        model: As for `attack`.
        path: A path's number, or "ensemble" for the mean of the paths' logits.
        out: The .onnx file. By default it is named after the model, in the working folder.
        noise: For a random model, take its standard normal draw as a second input, `noise`
            (float32, N x features). Otherwise the graph is noise-free.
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
    path = parse_path(path, loaded, ["ensemble"])
    label = path if loaded.paths else None
    factor = noise_factor(loaded.net, path)
    if noise and factor is None:
        raise InputError(f"{loaded.name} has no noise to take as an input: drop --noise")
    name = f"{loaded.stem}{path_suffix(label)}{'-noise' * noise}.onnx"
    file = output_path(out or name, ".onnx")
    generator = torch.Generator().manual_seed(options["seed"])
    try:
        split = loaded.load_data(options["data"], "test", options["limit"] or 1000, options["seed"])
        inputs = [split.images()]
    except DataUnavailableError:
        if options["data"]:
            raise
        split = None
        inputs = [torch.rand(64, *loaded.config.preprocessing.shape, generator=generator)]
    progress(Note(f"Model: {loaded.describe()}"))

    module: nn.Module = classifier(loaded.net, path)
    if noise and factor is not None:
        module = WithNoise(module, factor[0])
        inputs.append(torch.randn(len(inputs[0]), factor.shape[-1], generator=generator))
    progress(Advance("exporting", 0, 2))
    graph = to_onnx(module, inputs, graph_metadata(loaded.config, label))
    progress(Advance("exporting", 1, 2))
    runtime = OnnxModule(graph, device, insist=options["device"] != "auto")
    size = options["batch_size"] or batch_size_for(device, inputs[0].shape)
    inputs = [values.to(device) for values in inputs]
    expected, found = _logits(module.to(device), inputs, size), _logits(runtime, inputs, size)
    # Batches of 1 and 7 as well, since a size can get baked into a graph.
    small = [runtime(*(values[:n] for values in inputs)).cpu() - expected[:n] for n in (1, 7)]
    largest = torch.cat([found - expected, *small]).abs().max()
    difference = (largest / expected.abs().max().clamp_min(1e-12)).item()
    if not difference <= _TOLERANCE:
        raise OmpError(
            f"the graph differs from torch by {difference:.1e} of the largest logit, so {file} "
            "was not written: check that the weights are finite, or report this fault"
        )
    with replacing(file) as scratch:
        scratch.write_bytes(graph)
    file_accuracy, torch_accuracy = (
        accuracy(Target.right(logits, split.labels)) if split else None
        for logits in (found, expected)
    )
    return ExportResult(
        file=file,
        model=loaded.name,
        path=label,
        graph="deterministic" if factor is None else "noise-input" if noise else "noise-free",
        bytes=len(graph),
        provider=runtime.provider,
        data=split.name if split else None,
        n=len(found),
        max_difference=difference,
        clean_accuracy=file_accuracy,
        torch_clean_accuracy=torch_accuracy,
    )


def _logits(module: nn.Module, inputs: list[Tensor], size: int) -> Tensor:
    batches = zip(*(values.split(size) for values in inputs), strict=True)
    with exact_float32():
        return torch.cat([module(*batch).cpu() for batch in batches])
