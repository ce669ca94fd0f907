"""ompcli.study_noise: isotropic against anisotropic noise, on a bottleneck of two features."""

import tempfile
from pathlib import Path
from typing import Unpack

import torch

from ompcli.archs.layers import alternatives
from ompcli.defences import defence_of
from ompcli.devices import pick_device
from ompcli.errors import InputError
from ompcli.evaluation.evaluate import clean_accuracies, clean_logits
from ompcli.files import output_path
from ompcli.options import CommonOptions, complete
from ompcli.progress import Progress, silent
from ompcli.report.outputs import PLOT_KINDS, write_figure
from ompcli.report.studies import Bottleneck, noise_figure
from ompcli.results import NoisePanel, NoiseStudy
from ompcli.store.model import TorchModel
from ompcli.store.resolve import resolve
from ompcli.targets.paths import select
from ompcli.targets.target import Target
from ompcli.training.train import run_training


def study_noise(
    *models: str | Path,
    epochs: int = 8,
    out: str | Path = "noise.png",
    progress: Progress = silent,
    **options: Unpack[CommonOptions],
) -> NoiseStudy:
    """Draw the features, the class weights and the noise of WCA models with a 2-D bottleneck.

    Args:
        *models: Models trained with `wca_features=2`. With none, an isotropic and an anisotropic
            one are trained by the authors' recipe, on the sample data unless `data` is given.
        epochs: For that training.
        out: A .png, .svg or .pdf file.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `limit`, `batch_size`, `device` and `seed`.
    """
    options = complete(CommonOptions, options)
    file = output_path(out, *PLOT_KINDS)
    loaded = [(str(model), resolve(model)) for model in models]
    if not models:
        recipe = {
            "recipe": "paper",
            "wca_features": 2,
            "epochs": epochs,
            **options,
            "data": options["data"] or "sample",
        }
        with tempfile.TemporaryDirectory(prefix="ompcli-") as scratch:
            for kind in ("iso", "aniso"):
                folder = Path(scratch, kind)
                run_training(
                    folder, False, progress, recipe | {"wca": kind}, remember=False, attacked=1
                )
                loaded.append((kind, resolve(folder)))
    pairs = [_look(name, model, options) for name, model in loaded]
    write_figure(noise_figure([picture for picture, _ in pairs]), file)
    return NoiseStudy(panels=[panel for _, panel in pairs], file=file)


@torch.no_grad()
def _look(name: str, model: TorchModel, options: CommonOptions) -> tuple[Bottleneck, NoisePanel]:
    net, device, seed = model.net, pick_device(options["device"]), options["seed"]
    if net.noise is None or len(net.noise.factor()) != 2:
        raise InputError(f"{name} has no 2-D noise: train it with --wca and --wca-features 2")
    split = model.load_data(options["data"], "test", options["limit"] or 1000, seed)
    target = select(net, 0, device, options["batch_size"]).whole.target
    assert isinstance(target.module, torch.nn.Sequential)
    features = clean_logits(Target(target.module[:-1], device, target.batch_size), split)[0]
    (clean,) = clean_accuracies(target, split, seed)
    weights, factor = alternatives(net.layers[-1])[0].get_parameter("weight"), net.noise.factor()
    along = (weights @ factor).square().sum(1) / (weights.square().sum(1) * factor.square().sum())
    picture = Bottleneck(
        title=f"{defence_of(model.config).label}: {clean:.1%} right",
        classes=split.classes,
        features=features.numpy(),
        labels=split.labels.numpy(),
        weights=weights.numpy(),
        factor=factor.numpy(),
    )
    return picture, NoisePanel(model=name, clean_accuracy=clean, alignment=along.mean().item())
