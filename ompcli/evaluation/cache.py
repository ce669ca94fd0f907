"""Results of chunks, kept under a hash of everything that could change them.

An attack that is interrupted finds its finished chunks here, and `compare` its earlier models.
"""

import functools
import hashlib
import io
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ompcli.core import distributed
from ompcli.core.devices import device_name
from ompcli.core.draws import own_stream
from ompcli.core.errors import OmpError
from ompcli.core.files import cache_folder, write_bytes
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.evaluation.chunks import ChunkResult
from ompcli.models.attacked import AttackedModel

Results = list[list[ChunkResult]]
"""Of one curve on one chunk: for each attacked path, a result for each radius."""

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("torch", "ompcli", "timm", "torchvision")


class ResultCache:
    def __init__(self, models: Sequence[AttackedModel], split: Split, *inputs: object) -> None:
        """`inputs` are whatever else decides the results."""
        self.lasts = not any(map(_has_users_code, models))
        """Whether the key can be trusted beyond one interrupted command."""
        setting = [_source_digest(), torch.__version__, np.__version__, split.digest(), split.part]
        setting += [device_name(models[0].device), "" if self.lasts else _users_sources()]
        self._key = [*setting, *(_fingerprint(model, split) for model in models), *inputs]
        self._files: list[Path] = []

    def recall(self, specs: Sequence[AttackSpec], rows: slice) -> Results | None:
        file = self._file(specs, rows)
        return distributed.from_first(lambda: _read(file))

    def keep(self, specs: Sequence[AttackSpec], rows: slice, results: Results) -> None:
        if distributed.is_first():
            torch.save([[vars(each) for each in path] for path in results], content := io.BytesIO())
            with suppress(OSError, OmpError):  # A cache that fails must not cost the result.
                write_bytes(self._file(specs, rows), content.getbuffer())

    def clear(self) -> None:
        """Remove what this command has used."""
        for file in self._files:
            with suppress(OSError):
                file.unlink()

    def _file(self, specs: Sequence[AttackSpec], rows: slice) -> Path:
        key = [self._key, [spec.model_dump() for spec in specs], rows.start, rows.stop]
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        self._files.append(cache_folder() / "results" / f"{name}.pt")
        return self._files[-1]


def _read(file: Path) -> Results | None:
    try:
        saved = torch.load(file, weights_only=True)
        return [[ChunkResult(**fields) for fields in path] for path in saved]
    except Exception:  # Missing, or damaged in any of the unpickler's ways.
        return None


def _fingerprint(model: AttackedModel, split: Split) -> str:
    """Return a hash of a model's layers, its tensors, and its answers on and near a few images."""
    digest = hashlib.sha256(f"{type(model).__name__} {model.module!r}".encode())
    with own_stream(model.device, 0):
        clean = split[:2].images().to(model.device)
        answers = model.logits(
            torch.cat([clean, (clean + 0.03 * torch.randn_like(clean)).clamp(0, 1)])
        )
    tensors = [*model.module.state_dict().values(), getattr(model, "factor", None), answers]
    for tensor in (each for each in tensors if isinstance(each, Tensor)):
        digest.update(tensor.dequantize().float().numpy(force=True).tobytes())
    return digest.hexdigest()


def _has_users_code(model: AttackedModel) -> bool:
    homes = {type(layer).__module__.partition(".")[0] for layer in model.module.modules()}
    return model.users_code or not homes <= set(_LIBRARIES)


def _users_sources() -> str:
    """Return a hash of every imported file that is neither installed nor ompcli's own."""
    installed = tuple({sys.prefix, sys.base_prefix, str(_PACKAGE)})
    names = {vars(module).get("__file__") for module in list(sys.modules.values()) if module}
    digest = hashlib.sha256()
    for name in sorted(n for n in names if isinstance(n, str) and not n.startswith(installed)):
        with suppress(OSError):
            digest.update(Path(name).read_bytes())
    return digest.hexdigest()


@functools.cache
def _source_digest() -> str:
    # The version number would miss a checkout that was edited or pulled.
    files = sorted(_PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
