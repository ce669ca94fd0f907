"""Spends by yield: each costly round works down the nearest pairs for as long as it pays.

A round's move on a pair is the margin that it gained / the margin gained before, so it breaks a
pair whose gap is smaller than that. The moves that a round has made on this model thus give the
chance that it breaks each pair, and the next passes go where that chance is highest for its cost.
On a smooth network the moves are tiny, and every round stops after a few pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ompcli.attacks.audit.multitargeted import Pairs
from ompcli.attacks.audit.rounds import eligible, play
from ompcli.attacks.audit.schedule import Round
from ompcli.attacks.verifier import Verifier

_WORTH = 3000
"""The passes that one more broken image is worth, at an effort of 1. AutoAttack spends 4,000."""
_SMOOTH, _MOST_RUGGED = 0.01, 4.0
"""Where the mean move is above the first, a pair's gap says less. The worth rises in proportion,
by at most the second."""
_PASSES_PER_IMAGE = 250
"""The most that all rounds together spend for each standing image, or for `_FEW_IMAGES`."""
_FEW_IMAGES = 20
_SHORT_TRIAL = 12
"""The fewest pairs that a round is tried on at an effort below 1."""
_REPEATS_AHEAD = 3
"""How many more times a higher effort is taken to play each round, if any has broken an image."""
_OVERHEAD = 3
"""Starting a round costs about as much as this many more pairs."""
_NO_MOVE = 0.002
_FAR = 20.0
"""The largest gap that is told from a larger one."""
_TAIL = 2.5
"""Moves are taken to follow a Lomax law of this shape, whose tail is heavier than e^-x."""
_PRIOR = 2.0
"""The pairs that a guess counts as, before a round has been measured."""
_FADING = 0.7
"""A round is guessed to move this share as many pairs each time that it is repeated."""


@dataclass
class Moves:
    """What one round has done, on pairs that it had met equally often before."""

    pairs: int = 0
    moved: int = 0
    broke: int = 0
    total: float = 0.0


@dataclass
class Yields:
    """The moves on one model, by round and repeat."""

    moves: dict[tuple[Round, int], Moves] = field(default_factory=dict)

    def mean_move(self) -> float:
        """Return the mean move of the round that moves margins most."""
        first = [moves for (_, repeat), moves in self.moves.items() if repeat == 0]
        return max((moves.total / (moves.pairs + _PRIOR) for moves in first), default=0.0)

    def estimate(self, each: Round, repeat: int) -> tuple[float, float]:
        """Return the share of pairs that the round moves, and the mean size of those moves."""
        if repeat:
            share, size = self.estimate(each, repeat - 1)
            share *= _FADING
        else:
            # Ruggedness is the model's, so a round that moves margins raises hopes of the others.
            share, size = 0.5, max(each.usual_move, self.mean_move())
        seen = self.moves.get((each, repeat), Moves())
        # A run stops when its pair falls, so the move would have been larger: it is censored.
        size = (seen.total + _PRIOR * size) / (seen.moved - seen.broke + _PRIOR)
        return (seen.moved + _PRIOR * share) / (seen.pairs + _PRIOR), size

    def chances(self, each: Round, repeat: int, gaps: Tensor) -> Tensor:
        """Return the chance that the round breaks pairs with these gaps."""
        share, size = self.estimate(each, repeat)
        return share * (1 + gaps.clamp_max(_FAR) / (size * (_TAIL - 1))) ** -_TAIL


def spend(
    verifier: Verifier, pairs: Pairs, rounds: Sequence[Round], effort: float, yields: Yields
) -> None:
    """Try each round on a few pairs, then play the most promising until none is worth its cost.

    Below an effort of 1, the verifier is told what a higher one would be likely to break.
    """
    standing = len(verifier.open_rows())
    spending = _Spending(
        verifier, pairs, yields, {each: pairs.rounds >> each.key & 1 for each in rounds}
    )
    budget = effort * _PASSES_PER_IMAGE * max(standing, _FEW_IMAGES)
    trial = round(min(effort, 2) * min(8, 2 + standing / 80))
    if effort < 1:  # The rounds are short, and little but the trial will measure them.
        trial = _SHORT_TRIAL + standing // 40
    for each in rounds:
        rows = eligible(verifier, pairs, each)
        rows = rows[spending.repeats[each][rows] == 0]
        if each.tried and (each, 0) not in yields.moves and len(rows):
            # The very nearest may be so because nothing is left to find, so look further too.
            ranks = torch.linspace(0, min(len(rows) - 1, 4 * trial) ** 0.5, trial).square().round()
            budget -= spending.play(each, 0, rows[ranks.long().unique().to(rows.device)])
    while budget > 0 and (best := spending.most_promising(_WORTH * effort**2, budget)):
        budget -= spending.play(*best)
    # On a smooth loss the chances would be those of the guesses, and not of what was measured.
    if effort < 1 and yields.mean_move() > _SMOOTH:
        verifier.within_reach.copy_(verifier.within_reach.maximum(spending.within_reach()))


@dataclass
class _Spending:
    verifier: Verifier
    pairs: Pairs
    yields: Yields
    repeats: dict[Round, Tensor]
    """How often each pair has met each round."""

    def most_promising(self, worth: float, budget: float) -> tuple[Round, int, Tensor] | None:
        """Return the round, repeat and pairs that promise most for a pass, if they are worth it."""
        # A noisy model's image does not simply fall: any move of some size lowers its accuracy.
        gaps = self.pairs.gap().clamp_min(0.05 if self.verifier.problem.model.is_noisy else 0)
        worth *= min(_MOST_RUGGED, max(1, self.yields.mean_move() / _SMOOTH))
        best, found = 1 / worth, None
        for each, repeats in self.repeats.items():
            waiting = eligible(self.verifier, self.pairs, each)
            for repeat in repeats[waiting].unique().tolist():
                rows = waiting[repeats[waiting] == repeat]
                chances = self.yields.chances(each, repeat, gaps[rows])
                # A wave is at most four times what has been measured, to correct the estimate.
                seen = self.yields.moves.get((each, repeat), Moves()).pairs
                count = int((chances >= each.cost / worth).sum())
                count = min(count, max(16, 4 * seen), 1 + int(budget / each.cost / 4))
                value = chances[:count].sum().item() / (each.cost * (count + _OVERHEAD))
                if value > best:
                    best, found = value, (each, repeat, rows[:count])
        return found

    def within_reach(self) -> Tensor:
        """Return each image's chance of falling to more of the rounds that have been measured."""
        gaps, problem = self.pairs.gap(), self.verifier.problem
        if problem.model.is_noisy:  # A pair past 0 has done its harm, though its image stays open.
            gaps = gaps.masked_fill(gaps == 0, _FAR)
        ahead = _REPEATS_AHEAD if any(seen.broke for seen in self.yields.moves.values()) else 1
        stands = torch.ones(len(problem), device=gaps.device)
        for each, repeats in self.repeats.items():
            if (each, 0) not in self.yields.moves:
                continue
            waiting = eligible(self.verifier, self.pairs, each)
            for played in repeats[waiting].unique().tolist():
                rows = waiting[repeats[waiting] == played]
                for repeat in range(played, played + ahead):
                    missed = 1 - self.yields.chances(each, repeat, gaps[rows]).float()
                    stands.scatter_reduce_(0, self.pairs.image[rows], missed, "prod")
        return 1 - stands

    def play(self, each: Round, repeat: int, rows: Tensor) -> float:
        """Play the round, record its moves, and return its cost."""
        before = self.pairs[rows]
        play(self.verifier, self.pairs, rows, each, repeat)
        self.repeats[each][rows] += 1
        broke = ~self.pairs.still_open(self.verifier)[rows]
        moves = _moves(before, self.pairs[rows])
        if self.verifier.problem.model.is_random:  # Its margins move by chance.
            moves.zero_()
        moves = torch.where(broke, before.gap().clamp_max(_FAR), moves * (moves > _NO_MOVE))
        seen = self.yields.moves.setdefault((each, repeat), Moves())
        seen.pairs += len(rows)
        seen.moved += int(((moves > 0) | broke).sum())
        seen.broke += int(broke.sum())
        seen.total += moves.sum().item()
        return each.cost * (len(rows) + _OVERHEAD)


def _moves(before: Pairs, after: Pairs) -> Tensor:
    rounding = 1e-4 * before.clean_margin.abs()
    gained = (before.margin - after.margin - rounding).nan_to_num(0, 0, 0).clamp_min(0)
    earlier = (before.clean_margin - before.margin).maximum(before.margin / _FAR)
    return (gained / earlier).nan_to_num(0, 0, 0).amax(1)
