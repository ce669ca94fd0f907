"""A model in memory."""

from dataclasses import dataclass
from pathlib import Path

from ompcli.archs.network import Network
from ompcli.data import load_split
from ompcli.data.split import Split
from ompcli.defences import defence_of
from ompcli.errors import DataUnavailableError
from ompcli.specs import ModelConfig


@dataclass(frozen=True)
class Model:
    name: str
    config: ModelConfig
    net: Network
    own_data: Path | None = None
    """Where a run found its user's data."""
    chosen_as: str = ""
    """Why this model was taken, if the user named none."""

    @property
    def stem(self) -> str:
        """The name, fit to begin a file's."""
        return Path(self.name).resolve().name.removesuffix(".pth")

    def describe(self) -> str:
        parts = [self.config.arch, defence_of(self.config).label]
        if self.net.has_paths:
            parts.append(f"{self.net.paths} path{'s' * (self.net.paths > 1)}")
        reason = f", {self.chosen_as}" if self.chosen_as else ""
        return f"{self.name} ({', '.join(parts)}){reason}"

    def load_data(self, data: str | Path | None, part: str, limit: int | None, seed: int) -> Split:
        """Return images that fit this model: its own, unless `data` names others."""
        source = data or self.config.data or self.own_data
        if source is None:
            raise DataUnavailableError(f"{self.name} does not say where its data is: give --data")
        return load_split(source, part, limit=limit, seed=seed, model=self.config)
