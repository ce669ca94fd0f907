"""Plays a round on some pairs."""

from dataclasses import replace

import torch
from torch import Tensor

from ompcli.attacks.audit.multitargeted import Pairs
from ompcli.attacks.audit.schedule import Round
from ompcli.attacks.bpda import softened
from ompcli.attacks.problem import Problem
from ompcli.attacks.rules import Falling, Fixed
from ompcli.attacks.square import square
from ompcli.attacks.step import Runs
from ompcli.attacks.verifier import Verifier

_ODI_STEPS = 2
_SQUARE_QUERIES = (2000, 500, 5000, 100)
"""On each repeat, Square goes on as if at this query, which sets the size of its squares."""


def eligible(verifier: Verifier, pairs: Pairs, each: Round) -> Tensor:
    """Return the rows of the pairs that a round may take, from the smallest gap."""
    model, allowed = verifier.problem.model, pairs.still_open(verifier)
    if model.is_random and not each.on_random:
        allowed.zero_()
    if model.is_noisy or not each.is_targeted:
        allowed &= pairs.rank() < (each.noisy_pairs if each.is_targeted else 1)
    rows = allowed.nonzero()[:, 0]
    return rows[pairs.gap()[rows].argsort(stable=True)]


def play_within(
    verifier: Verifier, pairs: Pairs, each: Round, scale: float, repeat: int = 0
) -> None:
    """Play a round on the pairs within its gap x `scale`. Only a `repeat` takes one twice."""
    rows = eligible(verifier, pairs, each)
    rows = rows[pairs.gap()[rows] <= each.within * scale]
    if len(rows := rows if repeat else rows[pairs.rounds[rows] >> each.key & 1 == 0]):
        play(verifier, pairs, rows, each, repeat)


def play(verifier: Verifier, pairs: Pairs, rows: Tensor, each: Round, repeat: int) -> None:
    """Run the round on these pairs, and submit what it finds."""
    some, problem = pairs[rows], verifier.problem
    start = some.points if each.is_targeted else verifier.images[some.image]
    classes = verifier.logits.shape[-1]
    points = _propose(problem[some.image], some, start, each, repeat, classes)
    logits = verifier.submit(each.stage, some.image, points)
    pairs.rounds[rows] |= 1 << each.key
    if each.is_targeted:
        pairs.offer(problem, rows, points, logits)
    else:
        share_best(verifier, pairs, torch.isin(pairs.image, some.image).nonzero()[:, 0])


def share_best(verifier: Verifier, pairs: Pairs, rows: Tensor) -> None:
    """Offer these pairs their image's best candidate."""
    image = pairs.image[rows]
    pairs.offer(verifier.problem, rows, verifier.images[image], verifier.logits[:, image])


def _propose(
    problem: Problem, pairs: Pairs, start: Tensor, each: Round, repeat: int, classes: int
) -> Tensor:
    key = f"round {each.key} {repeat}"
    if each.method == "square" and each.start != "best":
        return square(replace(problem, seed=problem.seed + repeat), each.steps, key=key)
    if each.method == "square":
        first = _SQUARE_QUERIES[repeat % len(_SQUARE_QUERIES)]
        return square(problem, each.steps, start=start, first=first, key=key)
    if each.method == "softened":
        problem = problem.on(softened(problem.model, repeat))
    if each.start != "best":
        start = problem.clean if each.start == "clean" else problem.random_start(key)
    if each.start == "odi":
        start = _diversified(problem, start, 2 * problem.draws.uniform(f"{key} odi", classes) - 1)
    loss = each.loss
    if loss == "pair" or loss == "nearest members":  # mypy narrows this form.
        chosen = pairs.loss(problem, loss == "nearest members")
    else:
        chosen = loss
    if each.method == "linear":
        gradient = problem.gradient(problem.clean, chosen, exact=False).nan_to_num()
        return problem.threat.linear_optimum(gradient, problem.clean, problem.eps)
    rule = Falling(each.steps, each.first_step)
    return problem.ascend(start, rule, chosen, exact=each.exact, images=pairs.image).points


def _diversified(problem: Problem, start: Tensor, directions: Tensor) -> Tensor:
    def loss(images: Tensor, runs: Runs, bfloat16: bool) -> tuple[Tensor, Tensor, None]:
        logits = problem.model.forward(images, bfloat16)
        return logits, (logits.mean(0) * directions[runs.row]).sum(-1), None

    return problem.ascend(start, Fixed(_ODI_STEPS, problem.eps), loss, keep_last=True).points
