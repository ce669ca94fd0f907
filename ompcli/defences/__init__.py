"""The defences, by the name that config.json gives them."""

from ompcli.archs import build_layers
from ompcli.archs.network import Network
from ompcli.defences.base import Combined, Defence
from ompcli.defences.omp import Omp
from ompcli.defences.wca import Wca
from ompcli.errors import unknown
from ompcli.specs import ModelConfig

DEFENCES: dict[str, type[Defence]] = {"wca": Wca, "omp": Omp}
"""In the order in which they change a network."""


def defence_of(config: ModelConfig) -> Defence:
    for name in config.defences.keys() - DEFENCES.keys():
        raise unknown("defence", name, DEFENCES)
    parts = [
        kind.model_validate(config.defences[name])
        for name, kind in DEFENCES.items()
        if name in config.defences
    ]
    if len(parts) > 1:
        return Combined(parts=tuple(parts))
    return parts[0] if parts else Defence()


def build_network(config: ModelConfig) -> Network:
    """Return the network that a config describes, with fresh weights."""
    return Network(defence_of(config).modify(build_layers(config)))
