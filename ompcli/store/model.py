"""A model in memory."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ompcli.archs import ARCHS
from ompcli.archs.layers import Noise, Stochastic
from ompcli.archs.libraries import is_foreign
from ompcli.archs.network import Network
from ompcli.core.errors import DataUnavailableError, InputError
from ompcli.core.specs import ModelConfig
from ompcli.data import load_split
from ompcli.data.classes import numbered_classes
from ompcli.data.split import Split
from ompcli.defences import defence_of

AUTHORS = "the OMP authors"
"""The origin of weights that state no licence, and of any that began as those."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """Anything that MODEL can name."""

    name: str
    config: ModelConfig
    own_data: Path | None = None
    """Where a run found its user's data."""
    chosen_as: str = ""
    """Why this model was taken, if the user named none."""

    @property
    def paths(self) -> int | None:
        """The number of paths, or None for a model without any."""
        return None

    @property
    def stem(self) -> str:
        """The name, fit to begin a file's."""
        name = Path(self.name).resolve().name.removesuffix(".pth")
        return re.sub(r"(\.py)?:|@", "-", name)

    @property
    def is_random(self) -> bool:
        """Whether its layers are known to draw noise."""
        return False

    @property
    def protocol(self) -> str:
        """The attack that `--protocol paper` means for it."""
        return defence_of(self.config).protocol or "omp"

    def fingerprint(self) -> str | None:
        """Return a text for all that decides its answers, or None if that cannot be known."""
        return None

    def describe(self) -> str:
        parts = [self.config.arch, defence_of(self.config).label]
        if self.paths:
            parts.append(f"{self.paths} path{'s' * (self.paths > 1)}")
        reason = f", {self.chosen_as}" if self.chosen_as else ""
        return f"{self.name} ({', '.join(parts)}){reason}"

    def load_data(self, data: str | Path | None, part: str, limit: int | None, seed: int) -> Split:
        """Return images that fit this model: its own, unless `data` names others."""
        source = data or self.config.data or self.own_data
        if source is None:
            raise DataUnavailableError(f"{self.name} does not say where its data is: give --data")
        return load_split(source, part, limit=limit, seed=seed, model=self.config)


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    """One of ompcli's own."""

    net: Network
    folder: Path | None = None

    @property
    def paths(self) -> int | None:
        return self.net.paths if self.net.has_paths else None

    @property
    def is_random(self) -> bool:
        return any(isinstance(layer, Noise | Stochastic) for layer in self.net.modules())

    @property
    def is_authors(self) -> bool:
        return self.config.training.get("origin") == AUTHORS

    def weights_hash(self) -> str:
        """Return the SHA-256 of the tensors' bytes, in the order of their names."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.net.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        # The code of a defence or an architecture from another package may change unseen.
        plugged_in = not (self.config.arch in ARCHS or is_foreign(self.config.arch))
        if plugged_in or not type(defence_of(self.config)).__module__.startswith("ompcli."):
            return None
        return self.config.model_dump_json(exclude={"training"}) + self.weights_hash()


@dataclass(frozen=True, kw_only=True)
class ForeignModel(Model):
    """Someone else's network."""

    module: nn.Module

    def describe(self) -> str:
        shape = "x".join(map(str, self.config.preprocessing.shape))
        return f"{self.name} ({shape} images, {len(self.config.classes):,} classes)"


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    file: Path
    source_name: str
    source_hash: str | None
    """`TorchModel.weights_hash` of the model that one of our exports came from."""
    source_path: int | str

    def describe(self) -> str:
        return f"{self.name} (ONNX)"


def check_alike(models: Sequence[Model]) -> None:
    """Refuse models that cannot be scored on the same images and labels."""
    numbers = numbered_classes(len(models[0].config.classes))
    # Numbered classes go with any names, so the others are held to a model that has names.
    first = next((model for model in models if model.config.classes != numbers), models[0])
    for model in models:
        ours, theirs = first.config, model.config
        if ours.preprocessing.shape != theirs.preprocessing.shape:
            mine, other = ("x".join(map(str, c.preprocessing.shape)) for c in (ours, theirs))
            fault = f"{first.name} takes {mine} images and {model.name} takes {other}"
        elif len(ours.classes) != len(theirs.classes):
            mine, other = (str(len(c.classes)) for c in (ours, theirs))
            fault = f"{first.name} has {mine} classes and {model.name} has {other}"
        elif theirs.classes not in (ours.classes, numbers):
            pairs = zip(ours.classes, theirs.classes, strict=True)
            mine, other = next(pair for pair in pairs if pair[0] != pair[1])
            fault = f"{first.name} has the class '{mine}' where {model.name} has '{other}'"
        else:
            continue
        raise InputError(f"{fault}: name models that were made for the same data")
