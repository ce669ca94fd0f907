"""ompcli.inspect: a model's paths and noise, and what an attack does to its features."""

from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor, nn

from ompcli.api.labels import input_files, with_classes
from ompcli.archs import find_arch
from ompcli.archs.layers import Stochastic, replace_layers
from ompcli.archs.libraries import is_foreign
from ompcli.archs.network import Network
from ompcli.attacks.planning import default_pgd
from ompcli.core.devices import exact_float32, pick_device, with_gradients
from ompcli.core.errors import InputError
from ompcli.core.files import output_path
from ompcli.core.options import LabelOptions, complete
from ompcli.core.outputs import Guard
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.radius import parse_radius
from ompcli.core.results import Inspection, LayerChange
from ompcli.data.classes import is_unnamed
from ompcli.defences import defence_of
from ompcli.defences.omp import path_cosines
from ompcli.evaluation.clean import clean_accuracies
from ompcli.evaluation.runner import attack_once
from ompcli.models.selection import parse_path, select, select_model
from ompcli.report.marks import is_plot
from ompcli.report.outputs import PLOT_KINDS, write_figure
from ompcli.store.model import check_alike
from ompcli.store.reorder import reordered
from ompcli.store.resolve import resolve, resolve_any

_SHOWN = 3


@with_gradients
def inspect(
    model: str | Path | None = None,
    *,
    path: int | str = 0,
    pgd: str | float = "8/255",
    source: str | Path | None = None,
    plot: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[LabelOptions],
) -> Inspection:
    """Describe a model's paths and noise, and how far PGD moves its features, layer by layer.

    Args:
        model: One of ompcli's own models, as for `attack`.
        path: The path whose features are followed.
        pgd: The Linf radius. Every image gets all the steps.
        source: Another model to make the adversarial images on.
        plot: A .png, .svg or .pdf file for the first feature maps of clean and attacked images.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit` (200 by default), `labels`, `classes`, `batch_size`, `device`
            and `seed`.
    """
    options, eps = complete(LabelOptions, options), parse_radius(pgd, "--pgd")
    device, seed = pick_device(options["device"]), options["seed"]
    file = None if plot is None else output_path(plot, *PLOT_KINDS)
    loaded = resolve(model)
    data = options["data"] or loaded.default_data
    origin = loaded if source is None else resolve_any(source, data, options=options)
    (loaded,) = with_classes([loaded], options)
    if source is None or is_unnamed(origin.config.classes):
        (origin,) = with_classes([origin], options)
    check_alike([loaded, origin])
    if file:
        if is_foreign(loaded.config.arch):
            raise InputError("--plot needs one of ompcli's own architectures: drop it")
        inputs = input_files([loaded, origin], options["data"], options)
        Guard(inputs, overwrite).check_file(file, "--plot", is_plot)
    net, number = loaded.net, int(parse_path(path, loaded, []))
    limit, pixel_max = options["limit"] or 200, options["pixel_max"]
    split = loaded.load_data(
        options["data"], "test", limit, seed, pixel_max, labels=options["labels"]
    )
    origin = reordered(origin, loaded)
    classifiers = select_model(origin, number if source is None else 0, split, options).whole
    attacked = classifiers.model
    if not attacked.has_gradients:
        raise InputError(f"{origin.name} has no gradients: name the model that it came from")
    progress(Note(f"Model: {loaded.describe()}"))

    layers = _layers(net, number).to(device)
    spec = default_pgd(eps).model_copy(update={"keep": "last"})
    sizes, spreads = [], []
    for done, batch in enumerate(batches := split.chunks(attacked.batch_for(split.pixels.shape))):
        progress(Advance("attacking", done, len(batches)))
        pair = [batch.images().to(device), attack_once(attacked, batch, spec, seed).images]
        if file and done == 0:
            _draw(layers, loaded.config.arch, [images[:_SHOWN] for images in pair], file)
        lengths, logits = _follow(layers, *pair)
        sizes.append(lengths)
        spreads.append(logits.std(1))
    change, size = torch.cat(sizes, 2).mean(2).T.tolist()
    every = select(net, parse_path("all", loaded), device, options["batch_size"]).whole.model
    return Inspection(
        model=loaded.name,
        path=number if loaded.paths else None,
        source=origin.name,
        n=len(split),
        eps=eps,
        clean_accuracy=clean_accuracies(every, split, seed),
        cosines=path_cosines(net).tolist() if net.has_paths else None,
        measures=defence_of(loaded.config).measure(net)
        | {"logit_scale": torch.cat(spreads).mean().item()},
        layers=[
            LayerChange(name=name, change=moved, size=large)
            for name, moved, large in zip(layers, change, size, strict=True)
        ],
        file=file,
    )


def _layers(net: Network, path: int) -> nn.ModuleDict:
    """Return one path's layers by name, unfolded and free of noise."""
    names = [name for name, _ in net.layers.named_children()]
    layers = nn.ModuleDict(dict(zip(names, net.copy_stem() + net.copy_head(path), strict=True)))
    replace_layers(layers, Stochastic, lambda layer: layer.noise_free())
    return layers.eval().requires_grad_(False)


def _follow(layers: nn.ModuleDict, clean: Tensor, attacked: Tensor) -> tuple[Tensor, Tensor]:
    """Return [layers, 2, images], the Linf of the change and of the clean features; and logits."""
    lengths = []
    with exact_float32():
        for layer in layers.values():
            clean, attacked = layer(clean.clone()), layer(attacked.clone())
            both = torch.stack([attacked - clean, clean])
            lengths.append(both.flatten(2).abs().amax(2))
    return torch.stack(lengths), clean


def _draw(layers: nn.ModuleDict, arch: str, pair: list[Tensor], file: Path) -> None:
    from ompcli.report.studies import feature_figure  # matplotlib is slow to import.

    last = None if is_foreign(arch) else find_arch(arch).first_activation
    if last is None or last not in layers:
        raise InputError(f"{arch} names no first activation to draw: drop --plot")
    first = nn.Sequential(*list(layers.values())[: list(layers).index(last) + 1])
    images, maps = ([f(x).cpu().numpy() for x in pair] for f in (nn.Identity(), first))
    write_figure(feature_figure(images, maps), file)
