"""The Square attack (Andriushchenko et al., 2020): a random search that needs no gradient."""

import bisect

import torch
from torch import Tensor

from ompcli.attacks.problem import Problem
from ompcli.attacks.verifier import Verifier

QUERIES = 5000
_WITHOUT_GRADIENT = 1000
_FIRST_SHARE = 0.8
_HALVED_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The queries after which a square covers half as many pixels."""
_BLOCK = 100
"""The queries whose draws are made at once."""


def square(
    problem: Problem,
    queries: int = QUERIES,
    *,
    start: Tensor | None = None,
    first: int = 0,
    key: str = "square",
) -> Tensor:
    """Propose one candidate per image: draw one square anew, and keep it if it scores higher.

    Args:
        start: The points to go on from. By default, the threat model's random pattern.
        first: The number of the first query, which sets the size of the squares.
    """
    model, threat, criterion = problem.model, problem.threat, problem.criterion
    channels, height, width = problem.clean.shape[1:]

    def scored(part: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.logits(part.as_scored(points), searching=True)
        return (
            criterion.score(model, logits, part.labels),
            criterion.is_met(model, logits, part.labels),
        )

    if start is None:
        pattern = threat.square_start(problem.clean, problem.eps, problem.draws)
        start = problem.project(problem.clean + pattern)
    found, best, part = start.clone(), start, problem
    rows = torch.arange(len(problem), device=start.device)
    score, done = scored(part, best)
    for number, query in enumerate(range(first, first + queries - 1)):
        if number % _BLOCK == 0:
            draws = part.draws.uniform(f"{key} {query}", _BLOCK, 5 + channels)
        if done.any():
            found[rows[done]] = best[done]
            part, rows, best, score, draws = (
                part[~done],
                *(x[~done] for x in (rows, best, score, draws)),
            )
            if len(rows) == 0:
                break
        share = _FIRST_SHARE / 2 ** bisect.bisect_left(_HALVED_AFTER, query)
        side = max(1, min(round((share * height * width) ** 0.5), height - 1, width - 1))
        uniform = draws[:, number % _BLOCK]
        points = part.project(
            part.clean + threat.square_proposal(best - part.clean, part.eps, side, uniform)
        )
        new, done = scored(part, points)
        # An equal score moves on too, or a flat output would hold the search in place.
        better = (new >= score) | done
        best = torch.where(better[:, None, None, None], points, best)
        score = torch.where(better, new, score)
    found[rows] = best
    return found


def square_where_not_a_number(verifier: Verifier, rows: Tensor) -> None:
    """A gradient that is NaN says nothing of an image, so it must not count as a defence."""
    if len(rows := verifier.open_rows(rows)):
        verifier.submit("Square", rows, square(verifier.problem[rows], _WITHOUT_GRADIENT))
