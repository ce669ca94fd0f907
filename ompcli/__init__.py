"""Train, attack and export adversarially robust image classifiers.

Each command is a function here. They load on first use, so that importing ompcli is instant.
"""

import importlib
from typing import TYPE_CHECKING

from ompcli.errors import InputError, OmpError

if TYPE_CHECKING:
    from ompcli.evaluation.attack import attack
    from ompcli.evaluation.compare import compare
    from ompcli.evaluation.transfer import transfer
    from ompcli.exporting.export import export
    from ompcli.studies.bound import study_bound
    from ompcli.studies.noise import study_noise
    from ompcli.targets.paths import load
    from ompcli.tour import demo
    from ompcli.training.train import train

__all__ = [
    "InputError",
    "OmpError",
    "attack",
    "compare",
    "demo",
    "export",
    "load",
    "study_bound",
    "study_noise",
    "train",
    "transfer",
]

_HOMES = {
    "attack": "evaluation.attack",
    "compare": "evaluation.compare",
    "demo": "tour",
    "export": "exporting.export",
    "load": "targets.paths",
    "study_bound": "studies.bound",
    "study_noise": "studies.noise",
    "train": "training.train",
    "transfer": "evaluation.transfer",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ompcli' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ompcli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
