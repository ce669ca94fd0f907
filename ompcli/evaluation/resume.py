"""The finished pools of a long attack, kept in the cache until the whole of it is done."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path

import torch

from ompcli.core import distributed
from ompcli.core.draws import own_stream
from ompcli.core.errors import OmpError
from ompcli.core.files import cache_folder, write_bytes
from ompcli.data.split import Split
from ompcli.evaluation.kept import cache_key
from ompcli.evaluation.tally import Tally
from ompcli.models.attacked import AttackedModel

_PROBED = 4


class Unfinished:
    """A model is known by its answers, so this serves a module that has no file too."""

    def __init__(self, targets: list[AttackedModel], split: Split, *inputs: object) -> None:
        device, digest = targets[0].device, hashlib.sha256(split.digest().encode())
        with own_stream(device, 0):
            clean = split[:_PROBED].images().to(device)
            probe = torch.cat([clean, (clean + 0.01 * torch.randn_like(clean)).clamp(0, 1)])
            for target in targets:
                digest.update(target.logits(probe).cpu().numpy().tobytes())
                digest.update(type(target).__name__.encode())
        self._key = cache_key(device, digest.hexdigest(), *inputs)
        self._files: list[Path] = []

    def recall(self, attack: int, rows: slice) -> list[Tally] | None:
        self._files.append(file := self._file(attack, rows))
        return distributed.from_first(lambda: _read(file))

    def keep(self, attack: int, rows: slice, tallies: list[Tally]) -> None:
        if distributed.is_first():
            torch.save([vars(tally) for tally in tallies], content := io.BytesIO())
            with suppress(OSError, OmpError):  # A cache that fails must not cost the result.
                write_bytes(self._file(attack, rows), content.getbuffer())

    def finish(self) -> None:
        for file in self._files:
            with suppress(OSError):
                file.unlink()

    def _file(self, attack: int, rows: slice) -> Path:
        return cache_folder() / "unfinished" / f"{self._key}-{attack}-{rows.start}-{rows.stop}.pt"


def _read(file: Path) -> list[Tally] | None:
    try:
        return [Tally(**fields) for fields in torch.load(file, weights_only=True)]
    except Exception:  # Missing, or damaged in any of the unpickler's ways.
        return None
