"""The audit's rounds, as data. A pair's gap is its remaining margin / the margin gained on it."""

from dataclasses import dataclass
from typing import Literal

from torch import inf


@dataclass(frozen=True)
class Round:
    stage: str
    """Its name in the results."""
    key: int
    """Seeds its random draws, and marks the pairs that have been through it."""
    within: float
    """It takes the pairs with a gap below this, and if it `widens`, more."""
    steps: int
    method: Literal["gradient", "softened", "linear", "square"] = "gradient"
    """PGD on the gradient or on its softened form, one linear optimum, or queries of Square."""
    loss: Literal["pair", "nearest members", "margin", "ce"] = "pair"
    """The first two aim at the pair's class. The others run once for an image, untargeted."""
    start: Literal["best", "random", "odi"] = "best"
    """ODI first moves the logits in a random direction (Tashiro, Song and Ermon, 2020)."""
    first_step: float = 2.0
    """In radii."""
    exact: bool = False
    """Whether it needs float32."""
    widens: bool = False
    """Whether it goes on down the list of pairs for as long as it breaks any or moves margins."""
    noisy_pairs: int = 1
    """The most pairs that it takes of one image of a noisy model, where many gaps are 0."""
    on_random: bool = False
    """Whether a random model gets it. Its draws hide the small gains of the others."""

    @property
    def is_targeted(self) -> bool:
        return self.loss in ("pair", "nearest members")

    @property
    def cost(self) -> float:
        """For one pair, in forward and backward passes."""
        return self.steps * {"softened": 1.6, "square": 0.4}.get(self.method, 1.0)


OPENING_STEPS = 10
_TARGETED = "MultiTargeted"
FIRST_LOOK = Round(_TARGETED, 0, inf, 1, "linear", noisy_pairs=9, on_random=True)
TARGETED = (
    Round(
        _TARGETED, 1, 2.0, 4, loss="nearest members", first_step=1, noisy_pairs=4, on_random=True
    ),
    Round(_TARGETED, 2, 0.5, 15, noisy_pairs=2, on_random=True),
)
BY_YIELD = (
    Round("longer runs", 3, 0.08, 30, loss="nearest members", widens=True, on_random=True),
    Round("softened gradient", 4, 0.02, 30, "softened", widens=True),
    Round("restarts", 5, 0.04, 30, start="random", widens=True),
    Round("Square", 6, 0.0, 100, "square", "margin", widens=True),
    Round("longer runs", 7, 0.0, 60, loss="ce", widens=True),
    Round("restarts", 8, 0.0, 30, "softened", start="odi", widens=True),
)
"""Played in turn, again and again. Each drops out when it no longer moves any margin."""
LAST_LOOK = Round("longer runs", 9, 0.01, 30, first_step=0.5, exact=True)
OTHER_PATHS = (
    Round("other paths", 10, 0.15, 8, first_step=0.5, noisy_pairs=2),
    Round("other paths", 11, 0.06, 30, loss="nearest members", start="random"),
    Round("other paths", 12, 0.02, 30, first_step=0.5, exact=True),
)
"""For the pairs that another path has been through: they move its best points to this path's."""
