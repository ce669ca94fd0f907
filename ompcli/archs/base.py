"""What an architecture states about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from ompcli.archs.layers import Layers
from ompcli.core.specs import Optimiser


@dataclass(frozen=True)
class Schedule:
    """An architecture's training settings, which the user's options override."""

    epochs: int
    lr: float
    """The peak learning rate."""
    batch_size: int
    optimiser: Optimiser = "sgd"
    milestones: tuple[float, ...] | None = None
    """Fractions of the run after which the rate falls tenfold. None: it rises, then falls to 0."""


@dataclass(frozen=True)
class Arch:
    """An architecture. The layers that it names are keys of what `layers` returns."""

    layers: Callable[[int, int], Layers]
    """Returns the layers, with fresh weights, for these numbers of channels and of classes."""
    recipe: Schedule
    """The default settings."""
    paper_recipe: Schedule | None = None
    """The settings of --recipe paper."""
    width: int | None = None
    """The channels of its feature maps at full resolution, from which attacks size a batch."""
    first: str | None = None
    """The layer that OMP-a replaces."""
    middle: str | None = None
    """The layer that OMP-b replaces."""
    first_activation: str | None = None
    """The layer whose feature maps `inspect --plot` draws."""
    in_omp_paper: bool = False
    """Whether the OMP authors trained it, so that their penalty is known not to diverge."""
