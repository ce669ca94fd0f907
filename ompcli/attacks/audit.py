"""The audit: a schedule of attacks that spends its steps where they can still break an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ompcli.attacks import masking
from ompcli.attacks.duels import Duels
from ompcli.attacks.pgd import untargeted
from ompcli.attacks.problem import Problem, Referee, falling
from ompcli.attacks.square import square
from ompcli.core.specs import Loss
from ompcli.models.attacked import margin


@dataclass(frozen=True)
class Round:
    stage: str
    within: float
    """It takes the duels whose `gap` is below this."""
    steps: int
    rivals: int
    """The most that it takes of one image of a noisy model, where many gaps are 0."""
    first_step: float = 2.0
    """In radii."""
    restart: bool = False
    """From a random point, and not from the best so far."""
    rough: bool = True
    """Whether bfloat16 will do."""


OPENING_STEPS = 10
ROUNDS = (
    Round("targeted", torch.inf, 1, 9, first_step=1.0),
    Round("targeted", 2.0, 4, 4, first_step=1.0),
    Round("targeted", 0.5, 15, 2),
    Round("refined", 0.2, 40, 1),
    Round("restarts", 0.08, 40, 1, restart=True),
    Round("restarts", 0.05, 40, 1, restart=True),
    Round("refined", 0.03, 100, 1, rough=False),
)
_RANDOM_ROUNDS, _RANDOM_RUNS = 4, 1
"""A random model gets the first few only: its draws hide the small gains of the others."""
PERSISTENCE: tuple[tuple[float, int, Loss], ...] = (
    (0.5, 40, "margin"),
    (0.4, 100, "ce"),
    (0.4, 100, "margin"),
    (0.4, 100, "ce"),
    (0.4, 100, "margin"),
)
"""Long untargeted runs, for the images on which one step makes less than this share of the way.

There the loss is rugged: a plateau can end in a cliff, so a wide gap promises nothing.
"""
POLISH = (
    Round("other paths", 0.15, 8, 2, first_step=0.5),
    Round("other paths", 0.06, 30, 1, restart=True),
    Round("other paths", 0.02, 30, 1, first_step=0.5, rough=False),
)
"""For the duels that a sibling path has fought: they move its best points to this path's.

The nearest also get one more restart on each path, which the later paths gain from too.
"""
_UNLIKE, _DRIFTED = 0.25, 0.1
"""The shares of a duel's way by which two paths may differ before the image, or it, starts anew."""


@dataclass(frozen=True)
class Findings:
    """What an audit learned, which the audit of a sibling path starts from."""

    images: Tensor
    duels: Duels
    blind: Tensor
    signs: list[str]
    paths: int
    """How many have been audited."""


def audit(
    problem: Problem,
    referee: Referee,
    signs_of_masking: Callable[[], list[str]],
    earlier: Findings | None = None,
) -> Findings:
    """Submit candidates to the referee, stage by stage."""
    duels, blind = _gradient_stages(problem, referee, earlier)
    signs = [masking.PROBABILITIES] * problem.target.probabilities
    if blind.any():
        signs.append(masking.BLIND)
    # Where nothing stands, masking has hidden nothing.
    if len(referee.open_rows()):
        found = signs_of_masking()
        _escalate(problem, referee, blind | bool(found))
        signs += found
    return Findings(referee.images, duels, blind, signs, 1 + earlier.paths if earlier else 1)


def _gradient_stages(
    problem: Problem,
    referee: Referee,
    earlier: Findings | None = None,
    stage: str | None = None,
    only: Tensor | None = None,
) -> tuple[Duels, Tensor]:
    """Return the duels of the images left standing, and the images that had no gradient."""
    blind = torch.zeros_like(problem.labels, dtype=torch.bool)
    fresh = torch.ones_like(blind) if only is None else only.clone()
    duels = Duels.begin(problem, referee, referee.open_rows()[:0])
    if earlier:
        duels = _inherit(problem, referee, earlier)
        duels = _rounds(problem, referee, duels, POLISH, None, turn=earlier.paths)
        fresh[duels.rows] = False
        blind = earlier.blind & ~fresh
    if len(rows := _open(referee, fresh)):
        sizes = falling(problem.threat.eps, OPENING_STEPS)
        opening = untargeted(problem[rows], referee.images[rows], sizes)
        referee.submit(stage or "margin", rows, opening.images)
        blind[rows] = opening.blind
    duels += Duels.begin(problem, referee, _open(referee, fresh))
    rounds = ROUNDS[: _RANDOM_ROUNDS if problem.target.is_random else None]
    duels = _rounds(problem, referee, duels, rounds, stage)
    _persist(problem, referee, fresh, stage or "long runs")
    duels = duels[torch.isin(duels.rows, referee.open_rows())]
    # What the long runs won is handed on too.
    now = duels.shortfall(problem, referee.logits[:, duels.rows])
    duels.offer(torch.ones_like(duels.rows, dtype=torch.bool), referee.images[duels.rows], now)
    return duels, blind


def _rounds(
    problem: Problem,
    referee: Referee,
    duels: Duels,
    rounds: Sequence[Round],
    stage: str | None,
    turn: int = 0,
) -> Duels:
    """Play the rounds. A duel plays each once on all paths together, or with a `turn` on each."""
    for number, each in enumerate(rounds):
        duels = duels[torch.isin(duels.rows, referee.open_rows())]
        bit = 0 if turn else 1 << number
        chosen = (duels.gap() <= each.within) & (duels.played & bit == 0)
        if problem.target.is_noisy:
            chosen &= duels.places() < each.rivals
        if chosen.any():
            _play(
                problem,
                referee,
                duels,
                chosen,
                replace(each, stage=stage or each.stage),
                number + 100 * turn,
            )
            duels.played[chosen] |= bit
    return duels


def _persist(problem: Problem, referee: Referee, among: Tensor, stage: str) -> None:
    """Make the long runs."""
    eps = problem.threat.eps
    if len(rows := _open(referee, among)) == 0:
        return
    before = margin(referee.clean_logits, problem.labels).mean(0)
    one_step, part = before.clone(), problem[rows]
    stepped = referee.submit(stage, rows, untargeted(part, part.clean, [eps]).images)
    one_step[rows] = margin(stepped, part.labels).mean(0)
    runs = PERSISTENCE[: _RANDOM_RUNS if problem.target.is_random else None]
    for number, (share, steps, loss) in enumerate(runs):
        best = margin(referee.logits, problem.labels).mean(0)
        if len(rows := _open(referee, among & (one_step - before < share * (best - before)))) == 0:
            break
        part = problem[rows]
        start = part.random_start(f"long run {number}") if number > 2 else referee.images[rows]
        referee.submit(stage, rows, untargeted(part, start, falling(eps, steps), loss).images)


def _play(
    problem: Problem, referee: Referee, duels: Duels, chosen: Tensor, each: Round, number: int
) -> None:
    some = duels[chosen]
    start = problem[some.rows].random_start(f"round {number}") if each.restart else some.points
    sizes = falling(problem.threat.eps, each.steps, each.first_step)
    points = some.fight(problem, start, sizes, rough=each.rough, nearest=number % 2 == 1)
    logits = referee.submit(each.stage, some.rows, points)
    duels.offer(chosen, points, some.shortfall(problem, logits))


def _inherit(problem: Problem, referee: Referee, earlier: Findings) -> Duels:
    """Try another path's examples, and return those of its duels that say something here.

    Paths that differ only in their classifier drift little, and inherit most of a verdict.
    """
    rows = referee.open_rows()
    if len(rows):
        referee.submit("other paths", rows, earlier.images[rows])
    theirs = earlier.duels[torch.isin(earlier.duels.rows, referee.open_rows())]
    if len(theirs) == 0:
        return theirs
    logits = referee.submit("other paths", theirs.rows, theirs.points)
    first = theirs.shortfall(problem, referee.clean_logits[:, theirs.rows])
    ours = replace(theirs, first=first, now=theirs.shortfall(problem, logits))
    moved = torch.maximum((ours.now - theirs.now).abs(), (ours.first - theirs.first).abs())
    drift = moved.nan_to_num(torch.inf, torch.inf).amax(1)
    way = (ours.first - ours.now).amax(1).clamp_min(ours.now.amin(1))
    ours.played[drift > _DRIFTED * way] = 0
    # Where a path is another network altogether, the image starts afresh.
    return ours[~torch.isin(ours.rows, ours.rows[drift > _UNLIKE * way])]


def _escalate(problem: Problem, referee: Referee, suspect: Tensor) -> None:
    """Get round masked gradients: take them past the input's transforms, then do without."""
    if len(rows := _open(referee, suspect)) == 0:
        return
    if bypassed := masking.bypass(problem.target, problem.clean[rows[:1]]):
        _gradient_stages(replace(problem, target=bypassed), referee, None, "bypass", suspect)
    if len(rows := _open(referee, suspect)):
        referee.submit("square", rows, square(problem[rows]))


def _open(referee: Referee, among: Tensor) -> Tensor:
    rows = referee.open_rows()
    return rows[among[rows]]
