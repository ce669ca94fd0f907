"""ompcli.study_noise: isotropic against anisotropic noise, on a bottleneck of two features."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

import torch
from torch import nn

from ompcli.api.labels import input_files, with_classes
from ompcli.archs.layers import Classifier
from ompcli.archs.network import Network
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.draws import seed_stream
from ompcli.core.files import output_path
from ompcli.core.options import LabelOptions, complete
from ompcli.core.outputs import Guard
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.results import NoisePanel, NoiseStudy
from ompcli.data.holdout import record_files, split_digests
from ompcli.data.split import Split
from ompcli.defences.wca import Wca, alignment
from ompcli.evaluation.clean import clean_accuracies, clean_logits
from ompcli.models.attacked import AttackedModel
from ompcli.models.folding import classifier
from ompcli.models.selection import select
from ompcli.report.marks import is_plot
from ompcli.report.outputs import PLOT_KINDS, write_figure
from ompcli.report.studies import Bottleneck, noise_figure
from ompcli.store.resolve import resolve
from ompcli.training.recipes import WCA_PAPER_RECIPE
from ompcli.training.trainer import Trainer

_STEPS = 4000
_CPU = torch.device("cpu")


@with_gradients
def study_noise(
    model: str | Path | None = None,
    *,
    out: str | Path = "noise.png",
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[LabelOptions],
) -> NoiseStudy:
    """Train an isotropic and an anisotropic WCA head with two features, and draw both.

    Args:
        model: Any model, as for `attack`. The heads sit on the frozen features of its first path.
        out: A .png, .svg or .pdf file.
        overwrite: Replace a file that is not ompcli's own output. An input is never replaced.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit` (2,000 by default), `labels`, `classes`, `batch_size`, `device`
            and `seed`.
    """
    options = complete(LabelOptions, options)
    device, seed = pick_device(options["device"]), options["seed"]
    file = output_path(out, *PLOT_KINDS)
    (loaded,) = with_classes([resolve(model)], options)
    guard = Guard(input_files([loaded], options["data"], options), overwrite)
    guard.check_file(file, "--out", is_plot)
    load = partial(loaded.load_data, options["data"], limit=options["limit"] or 2000, seed=seed)
    load = partial(load, pixel_max=options["pixel_max"], labels=options["labels"])
    splits = [load("train")]
    seen = record_files(split_digests(splits[0]), loaded.training_files())
    splits.append(load("test", trained_on=[seen]))
    progress(Note(f"Model: {loaded.describe()}"))
    body = AttackedModel(classifier(loaded.net, 0)[:-1].to(device), device, options["batch_size"])
    train, test = (
        replace(split, pixels=clean_logits(body, split, progress)[0, :, :, None, None])
        for split in splits
    )
    with torch.random.fork_rng(devices=[]):
        looks = [
            _look(kind, _head(kind, train, seed, progress), test, seed) for kind in ("iso", "aniso")
        ]
    write_figure(noise_figure([picture for picture, _ in looks]), file)
    return NoiseStudy(model=loaded.name, panels=[panel for _, panel in looks], file=file)


def _head(kind: Literal["iso", "aniso"], features: Split, seed: int, progress: Progress) -> Network:
    seed_stream(seed, 0)
    defence = Wca(noise=kind, features=2)
    last = Classifier(features.shape[0], len(features.classes))
    layers = defence.modify({"flatten": nn.Flatten(), "linear": last}, features.shape)
    del layers["bottleneck_relu"]  # It would leave two features one quadrant, or none.
    recipe = WCA_PAPER_RECIPE
    epochs = max(3, _STEPS // -(-len(features) // recipe.batch_size))
    recipe = replace(recipe, epochs=epochs, lr=0.1, augment="none")
    trainer = Trainer(Network(layers), defence, recipe, features, _CPU)
    for epoch in range(epochs):
        progress(Advance(f"training the {kind} head", epoch, epochs))
        trainer.epoch(epoch, lambda share: None)
    return trainer.net.eval()


@torch.no_grad()
def _look(kind: str, head: Network, features: Split, seed: int) -> tuple[Bottleneck, NoisePanel]:
    assert head.noise is not None
    (clean,) = clean_accuracies(select(head, 0, _CPU).whole.model, features, seed)
    weights, factor = head.layers[-1].get_parameter("weight"), head.noise.factor()
    picture = Bottleneck(
        title=f"{kind.capitalize()}tropic noise: {clean:.1%} right",
        classes=features.classes,
        features=head.layers[:-1](features.images()).numpy(),
        labels=features.labels.numpy(),
        weights=weights.detach().numpy(),
        factor=factor.numpy(),
    )
    return picture, NoisePanel(noise=kind, clean_accuracy=clean, alignment=alignment(head))
