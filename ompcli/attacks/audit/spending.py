"""Spends by yield: a costly round works down the nearest pairs for as long as it moves margins.

A round's move on a pair is the margin that it gained / the margin gained before, so it would have
broken any pair whose gap is smaller. The moves that it has lately made thus say how far down the
list it is worth going. On a smooth network they are tiny, and it stops after a few pairs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ompcli.attacks.audit.multitargeted import Pairs
from ompcli.attacks.audit.rounds import eligible, play
from ompcli.attacks.audit.schedule import Round
from ompcli.attacks.verifier import Verifier

SAFETY = 1.5
"""A round takes the pairs with a gap up to this many times its large moves."""
LARGE = 0.95
"""The quantile that counts as a large move."""
_SLIGHT = 0.02
"""A round whose large moves are below this has stopped paying."""
_PASSES_PER_IMAGE = 220
"""The most that all rounds together spend for each standing image, at an effort of 1."""
_FEW_IMAGES = 12
_REPEATS = 12


def spend(
    verifier: Verifier, pairs: Pairs, rounds: Sequence[Round], effort: float, fresh: Tensor
) -> list[Round]:
    """Play the rounds in turn until none pays, and return those that ever did.

    A round's own `within` covers the `fresh` pairs. The others need a measured move.
    """
    standing = len(verifier.open_rows())
    budget = effort * _PASSES_PER_IMAGE * max(standing, _FEW_IMAGES)
    trial = max(1, round(min(effort, 2) * min(8, 2 + standing / 80)))
    moves = {each: torch.zeros(0, device=fresh.device) for each in rounds}
    paid: list[Round] = []
    for repeat in range(
        1 if verifier.problem.model.is_random else max(1, round(_REPEATS * effort))
    ):
        for each in list(moves):
            if budget <= 0 and repeat:
                return paid
            new = _work_down(
                verifier, pairs, each, repeat, moves[each], effort, trial, fresh, budget
            )
            budget -= each.cost * len(new)
            if _large(new) < _SLIGHT / effort:
                del moves[each]
            else:
                moves[each] = new
                paid += [each] if repeat == 0 else []
    return paid


def _work_down(
    verifier: Verifier,
    pairs: Pairs,
    each: Round,
    repeat: int,
    earlier: Tensor,
    effort: float,
    trial: int,
    fresh: Tensor,
    budget: float,
) -> Tensor:
    """Play one round in waves of growing size, and return the move that it made on each pair."""
    waiting, moves, count = eligible(verifier, pairs, each), earlier[:0], trial
    if repeat == 0:
        certain = (pairs.gap() <= each.within * effort) & fresh
        waiting = torch.cat([waiting[certain[waiting]], waiting[~certain[waiting]]])
        count = max(count, int(certain[waiting].sum()))
    else:
        count = max(count, int((pairs.gap()[waiting] <= _large(earlier) / 2).sum()))
    while len(wave := waiting[:count]):
        before = pairs[wave]
        play(verifier, pairs, wave, each, repeat)
        broke = ~pairs.still_open(verifier)[wave]
        moves = torch.cat([moves, _moves(verifier, before, pairs[wave], broke)])
        waiting = waiting[count:]
        waiting = waiting[pairs.still_open(verifier)[waiting]]
        reach = SAFETY * effort**0.5 * _large(torch.cat([moves, earlier[len(moves) :]]))
        count = int((pairs.gap()[waiting] <= reach).sum())
        # A pair that fell says only that the move was at least its gap.
        if broke[len(wave) // 2 :].float().mean() >= 0.25:
            count = max(count, len(wave))
        count = min(count, 4 * len(moves), max(0, int(budget / each.cost / 3) - len(moves)))
    return moves


def _moves(verifier: Verifier, before: Pairs, after: Pairs, broke: Tensor) -> Tensor:
    if verifier.problem.model.is_random:  # Its margins move by chance.
        return before.gap().clamp_max(1) * broke
    gained = (before.margin - after.margin - 1e-4 * before.clean_margin.abs()).nan_to_num(0, 0, 0)
    earlier = (before.clean_margin - before.margin).clamp_min(1e-30)
    return torch.where(broke, before.gap(), (gained / earlier).nan_to_num().amax(1)).clamp(0, 1)


def _large(moves: Tensor) -> float:
    return moves.quantile(LARGE, interpolation="higher").item() if len(moves) else 0.0
