"""The audit's rounds, as data. A pair's gap is its remaining margin / the margin gained on it."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import inf


@dataclass(frozen=True)
class Round:
    stage: str
    """Its name in the results."""
    key: int
    """Seeds its random draws, and marks the pairs that have been through it."""
    steps: int
    method: Literal["gradient", "softened", "linear", "square"] = "gradient"
    """PGD on the gradient or on its softened form, one linear optimum, or queries of Square."""
    loss: Literal["pair", "nearest members", "margin", "ce"] = "pair"
    """The first two aim at the pair's class. The others run once for an image, untargeted."""
    start: Literal["best", "clean", "random", "odi"] = "best"
    """ODI first moves the logits in a random direction (Tashiro, Song and Ermon, 2020)."""
    first_step: float = 2.0
    """In radii."""
    exact: bool = False
    """Whether it needs float32."""
    within: float = inf
    """It takes the pairs with a gap below this."""
    usual_move: float = 0.003
    """In `BY_YIELD`, a guess at its move, until that has been measured."""
    tried: bool = True
    """In `BY_YIELD`, whether it is tried on every model, and not only where others move margins."""
    always_tried: bool = False
    """Whether it is tried even at an effort below 1."""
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
FIRST_LOOK = Round(_TARGETED, 0, 1, "linear", noisy_pairs=9, on_random=True)
TARGETED = (
    Round(
        _TARGETED,
        1,
        4,
        loss="nearest members",
        first_step=1,
        within=2,
        noisy_pairs=4,
        on_random=True,
    ),
    Round(_TARGETED, 2, 15, within=0.5, noisy_pairs=2, on_random=True),
)
BY_YIELD = (
    Round("longer runs", 3, 30, loss="nearest members", usual_move=0.03, on_random=True),
    Round("softened gradient", 4, 30, "softened", "margin", usual_move=0.01, always_tried=True),
    Round("restarts", 5, 30, start="random", usual_move=0.02, always_tried=True),
    Round("Square", 6, 150, "square", "margin", always_tried=True),
    Round("longer runs", 7, 60, loss="ce"),
    Round("restarts", 8, 30, "softened", start="odi"),
    Round("Square", 13, 1200, "square", "margin", start="random", usual_move=0.001, tried=False),
)
"""Each takes as many pairs, as often, as its measured moves justify."""
ON_NOISY = Round("longer runs", 14, 100, loss="margin", start="clean", within=0.25)
"""A noisy model's accuracy falls with every margin near 0, not only with those that cross it."""
LAST_LOOK = Round("longer runs", 9, 30, first_step=0.5, exact=True, within=0.01)
OTHER_PATHS = (
    Round("other paths", 10, 8, first_step=0.5, within=0.15, noisy_pairs=2),
    Round("other paths", 11, 30, loss="nearest members", start="random", within=0.06),
    Round("other paths", 12, 30, first_step=0.5, exact=True, within=0.02),
)
"""For the pairs that another path has been through: they move its best points to this path's."""


def by_yield(effort: float) -> list[Round]:
    """Return the rounds that are played by yield. Below an effort of 1, they are shorter.

    Ten steps show most of a round's move, and a short trial on a dozen images tells far
    more of the model than a whole one on one image.
    """
    if effort >= 1:
        return list(BY_YIELD)
    return [
        replace(each, steps=max(10, round(effort**0.5 * each.steps)), tried=each.always_tried)
        for each in BY_YIELD
    ]
