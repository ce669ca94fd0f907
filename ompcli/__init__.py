"""Train, attack and export adversarially robust image classifiers.

Each command is a function here. They load on first use, so that importing ompcli is instant.
"""

import importlib
import os
from typing import TYPE_CHECKING

from ompcli.core.errors import InputError, OmpError

# onnxruntime reads this when it is first imported, which torch's exporter does too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A timeout that is meant as "never" overflows in the Hub's client, past 2**31 milliseconds.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 2**21))

if TYPE_CHECKING:
    from ompcli.api.attack import attack
    from ompcli.api.audit import audit
    from ompcli.api.compare import compare
    from ompcli.api.demo import demo
    from ompcli.api.export import export
    from ompcli.api.inspect import inspect
    from ompcli.api.pgd import pgd
    from ompcli.api.recalibrate import recalibrate
    from ompcli.api.study_bound import study_bound
    from ompcli.api.study_noise import study_noise
    from ompcli.api.train import train
    from ompcli.api.transfer import transfer
    from ompcli.models.selection import load
    from ompcli.store.publish import zoo_push
    from ompcli.store.pulling import zoo_import, zoo_pull
    from ompcli.store.zoo import zoo_list, zoo_show

__all__ = [
    "InputError",
    "OmpError",
    "attack",
    "audit",
    "compare",
    "demo",
    "export",
    "inspect",
    "load",
    "pgd",
    "recalibrate",
    "study_bound",
    "study_noise",
    "train",
    "transfer",
    "zoo_import",
    "zoo_list",
    "zoo_pull",
    "zoo_push",
    "zoo_show",
]

_HOMES = {
    "attack": "api.attack",
    "audit": "api.audit",
    "compare": "api.compare",
    "demo": "api.demo",
    "export": "api.export",
    "inspect": "api.inspect",
    "load": "models.selection",
    "pgd": "api.pgd",
    "recalibrate": "api.recalibrate",
    "study_bound": "api.study_bound",
    "study_noise": "api.study_noise",
    "train": "api.train",
    "transfer": "api.transfer",
    "zoo_import": "store.pulling",
    "zoo_list": "store.zoo",
    "zoo_pull": "store.pulling",
    "zoo_push": "store.publish",
    "zoo_show": "store.zoo",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ompcli' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ompcli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
