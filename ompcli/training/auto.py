"""The defaults that depend on the data or on the first weights: above all, those of --adv auto.

docs/robust-training.md has the trials behind these numbers.
"""

import math
from typing import Any

import torch

from ompcli.archs.libraries import is_foreign
from ompcli.core.options import TrainOptions
from ompcli.data.split import Split
from ompcli.threats import find_threat

_FROM_SCRATCH = {"optimiser": "adam", "lr": 2e-3, "epochs": 44, "batch_size": 64}
"""For someone else's network with random weights. Muon would need to know its layers."""
_MANY = 20_000
"""With so many images, a network that a CPU can train underfits, even with plain crops."""
_LARGE_RADIUS = 12.5 / 255
"""Per pixel. Above it N-FGSM's noise and a weaker contrast would drown the image."""


def picked_options(
    options: TrainOptions, chosen: dict[str, Any], train: Split, is_trained: bool
) -> dict[str, Any]:
    """Return values for options that the user left out.

    Args:
        options: Every option, with the fixed defaults.
        chosen: Those that the user set.
        is_trained: Whether the run starts from trained weights.
    """
    picks: dict[str, Any] = {}
    if is_foreign(options["arch"]) and not is_trained:
        picks |= _FROM_SCRATCH
        if "optimiser" in chosen:
            del picks["lr"]
    if options["adv"] == "auto":
        picks |= {"weight_average": 0.05, "radius_warmup": 0.5}
        picks |= _fine_tuning(len(train)) if is_trained else _from_nothing(options, len(train))
        if _per_pixel(options, train) > _LARGE_RADIUS:
            picks |= {"adv_steps": 4, "epochs": max(10, picks["epochs"] // 2)}
            picks.pop("augment", None)
            picks.pop("awp", None)
    if "omp_at" in chosen:  # It names a layer of the default network.
        picks.pop("arch", None)
    return {name: value for name, value in picks.items() if name not in chosen}


def _per_pixel(options: TrainOptions, train: Split) -> float:
    eps = torch.tensor(float(options["eps"] or 0))
    return find_threat(options["norm"]).per_pixel(train[:1].images(), eps).item()


def _fine_tuning(images: int) -> dict[str, Any]:
    return {"epochs": min(40, max(10, math.ceil(9000 / images)))}


def _from_nothing(options: TrainOptions, images: int) -> dict[str, Any]:
    """The fewer the images, the more epochs, and the more it pays to keep from overfitting."""
    epochs = min(150, max(30, round(110 * math.sqrt(5000 / images))))
    if images >= _MANY:
        return {"arch": "wrn-16-4-s2", "epochs": epochs}
    augment = "strong-flip" if options["augment"] == "crop-flip" else "strong"
    against_overfitting = {"augment": augment, "awp": 0.005}
    return {"arch": "wrn-10-3-s2", "epochs": epochs, "batch_size": 64} | against_overfitting
