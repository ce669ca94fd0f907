"""Finds out whether a model's gradient can be trusted, and looks for a better one if not.

The signs are those of Athalye, Carlini and Wagner (2018). Every check runs on images that an attack
has left standing, since only there can masking have changed the figure.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ompcli.attacks.bpda import Approximation, approximated
from ompcli.attacks.derivatives import STRAIGHT_THROUGH, softened
from ompcli.attacks.problem import Problem
from ompcli.attacks.rules import Falling
from ompcli.attacks.square import square
from ompcli.attacks.step import Runs
from ompcli.attacks.verifier import Verifier
from ompcli.core.devices import precise
from ompcli.core.draws import own_stream
from ompcli.models.attacked import AttackedModel

PROBABILITIES = "the outputs are probabilities"
ZERO_GRADIENT = "gradients are zero or not finite"
UNPREDICTIVE = "gradients disagree with finite differences"
BPDA_WINS = "BPDA beats the model's own gradient"
LARGE_RADIUS = "images stand at a radius that can erase them"

_APPROXIMATIONS = [
    Approximation(derivatives, skip_input, inner_logits)
    for derivatives, skip_input in (
        (STRAIGHT_THROUGH, False),
        (STRAIGHT_THROUGH, True),
        (softened(), False),
    )
    for inner_logits in (True, False)
]
_SMOOTHED = Approximation({}, input_noise=4 / 255)
_SAME_DIRECTION = 0.98
"""The cosine above which two gradients count as one."""
_RACE_STEPS = 10
_CLEAR_LEAD = 0.1
"""One attack beats another on an image if it gains this share more margin."""
_SCALES = (2 / 255, 8 / 255, 24 / 255, 0.4 / 255)
_DIRECTIONS = 10
_PREDICTIVE = 0.7
"""The correlation between a gradient's predictions and finite differences that clears it."""
_PREDICTION_ERROR = 0.25
_QUERIES = 100
_SQUARE_SHARE = 0.5
"""So few queries of Square gain about a quarter of what a sound gradient does."""


@dataclass(frozen=True)
class Check:
    stand_in: AttackedModel | None = None
    """The model with a better gradient than its own, if one was found."""
    own_is_useful: bool = True
    """Whether its own gradient was the better one anywhere."""
    suspect: bool = False
    """Whether the best gradient failed to predict finite differences on some image."""


def check_gradient(verifier: Verifier, probes: int) -> Check:
    """Test the gradient on some survivors, and race it against BPDA if there is any doubt."""
    problem = verifier.problem
    if problem.model.probabilities:
        verifier.note(PROBABILITIES)
    if len(rows := probe_rows(verifier, probes)) == 0:
        return Check()
    if verifier.zero_gradient[verifier.open_rows()].any():
        verifier.note(ZERO_GRADIENT)
    part = problem[rows]
    points = part.random_start("masking")
    own = _gradient(part, points)
    suspect = bool(unpredictive(part, points, own).any())
    # In a network that hides nothing, even the boldest approximation is the gradient itself.
    boldest = (_stand_in(problem, how) for how in _APPROXIMATIONS[2:4])
    model = next(filter(None, boldest), None)
    if not suspect and (model is None or _agree(own, _try_gradient(part, points, model))):
        return Check()
    stand_in, own_is_useful = _race(verifier, rows, points, own, suspect)
    if stand_in is None:
        return Check(suspect=suspect)
    verifier.note(BPDA_WINS)
    part = part.on(stand_in)
    suspect = bool(unpredictive(part, points, _gradient(part, points)).any())
    return Check(stand_in, own_is_useful, suspect)


def mark_masked(verifier: Verifier, check: Check) -> None:
    """Mark the survivors on which no gradient worked: it predicts nothing, and Square keeps up."""
    if not check.suspect or len(rows := verifier.open_rows()) == 0:
        return
    problem = verifier.problem.on(check.stand_in or verifier.problem.model)
    for key in ("masking", "masking again"):  # Twice, since ten directions can fail by chance.
        points = problem[rows].random_start(key)
        rows = rows[unpredictive(problem[rows], points, _gradient(problem[rows], points), key)]
        if len(rows) == 0:
            return
    part = problem[rows]
    searched = square(part, _QUERIES)
    clean, by_gradient, by_square = (
        _margin(part, points) for points in (part.clean, verifier.images[rows], searched)
    )
    verifier.submit("Square", rows, searched)
    rows = verifier.open_rows(rows[~(clean - by_square < _SQUARE_SHARE * (clean - by_gradient))])
    if len(rows):
        verifier.masked[rows] = True
        verifier.note(UNPREDICTIVE)


def clear_masked(verifier: Verifier, check: Check, rows: Tensor, searched: Tensor) -> None:
    """Unmark the images on which the gradient has proved sound, given a long run of Square.

    Coarse logits, such as int8's, can hide every random direction. The gradient is sound if it
    predicts what its own attack gained, and Square has not reached that.
    """
    part = verifier.problem.on(check.stand_in or verifier.problem.model)[rows]
    found = verifier.images[rows]
    clean, by_gradient, by_square = (_margin(part, x) for x in (part.clean, found, searched))
    predicted = (_gradient(part, (part.clean + found) / 2) * (found - part.clean)).sum((1, 2, 3))
    gained = clean - by_gradient
    is_sound = (by_square > by_gradient) & ((predicted - gained).abs() < _PREDICTION_ERROR * gained)
    verifier.masked[rows[is_sound]] = False


def probe_rows(verifier: Verifier, count: int) -> Tensor:
    """Return survivors to test: those that the attack moved least, and then one of each class."""
    rows = verifier.open_rows()
    clean, now = verifier.margins()
    rows = rows[(clean - now)[rows].nan_to_num().argsort(stable=True)]
    labels = verifier.problem.labels[rows]
    earlier_of_class = (labels[:, None] == labels).tril(-1).sum(1)
    earlier_of_class[: count // 4] = 0
    return rows[earlier_of_class.argsort(stable=True)[:count]]


def unpredictive(
    problem: Problem, points: Tensor, gradient: Tensor, key: str = "masking"
) -> Tensor:
    """Return where the gradient does not predict the margin's change along random directions.

    It is cleared at any one scale: rounding hides the small ones, and curvature the large.
    """
    failed = torch.ones_like(problem.labels, dtype=torch.bool)
    here = _differenced(problem, points)
    if not torch.allclose(here, _differenced(problem, points), equal_nan=True):
        # Its noise does not come from torch's stream, so differences would be noise alone.
        return ~(gradient.abs().flatten(1).amax(1) > 0)
    for scale in _SCALES:
        rows = failed.nonzero()[:, 0]
        part, start = problem[rows], points[rows]
        base, predicted, found = _differenced(part, start), [], []
        for number in range(_DIRECTIONS):
            signs = (part.draws.uniform(f"{key} {scale} {number}", *start.shape[1:]) - 0.5).sign()
            moved = (start + scale * signs).clamp(0, 1)
            predicted.append((gradient[rows] * (moved - start)).sum((1, 2, 3)))
            found.append(_differenced(part, moved) - base)
        centred = (x - x.mean(0) for x in (torch.stack(predicted), torch.stack(found)))
        failed[rows] = ~(_cosine(*(x.T for x in centred)) > _PREDICTIVE)
        if not failed.any():
            break
    return failed


def _race(
    verifier: Verifier, rows: Tensor, points: Tensor, own: Tensor, suspect: bool
) -> tuple[AttackedModel | None, bool]:
    """Return the approximation that gains most margin in a short PGD, if it beats the gradient."""
    problem, part = verifier.problem, verifier.problem[rows]
    # An output without a slope, such as a one-hot row, cannot rank attacks. Inner logits can.
    has_slope = bool((own.abs().flatten(1).amax(1) > 0).all())
    inner = None if has_slope else _stand_in(problem, _APPROXIMATIONS[0])
    scored, gradients, gains = part.on(inner or problem.model), [own], {}
    clean = _margin(scored, part.clean)

    def gain(model: AttackedModel) -> Tensor:
        found = part.on(model).ascend(part.clean, Falling(_RACE_STEPS)).points
        if model is not problem.model:
            verifier.submit("BPDA", rows, found)
        return (clean - _margin(scored, found).clamp_min(0)).nan_to_num()

    for how in _APPROXIMATIONS if suspect else _APPROXIMATIONS[:4]:
        model = _stand_in(problem, how)
        gradient = None if model is None else _try_gradient(part, points, model)
        if model and gradient is not None and not any(_agree(g, gradient) for g in gradients):
            gradients.append(gradient)
            gains[model] = gain(model)
    if not (gains or suspect):
        return None, True
    own_gain = gain(problem.model)
    # Smoothing costs several passes a step, so it must gain clearly more than all the rest.
    if suspect and has_slope and (smoothed := _stand_in(problem, _SMOOTHED)):
        found = gain(smoothed)
        if all(
            found.sum() > (1 + _CLEAR_LEAD) * each.sum() for each in (own_gain, *gains.values())
        ):
            gains[smoothed] = found
    if not gains:
        return None, True
    # The list runs from the simplest, which a later one must beat clearly.
    most = max(each.sum() for each in gains.values())
    best = next(model for model, each in gains.items() if each.sum() >= most - 0.02 * most.abs())
    lead = _CLEAR_LEAD * torch.maximum(own_gain, gains[best]) + 1e-4 * clean.abs()
    # Where both gain nothing, the radius is too small to tell, and a gradient of zero is no use.
    if not (gains[best] > own_gain + lead).any() and has_slope:
        return None, True
    return best, bool((own_gain > gains[best] + lead).any())


def _stand_in(problem: Problem, how: Approximation) -> AttackedModel | None:
    with suppress(Exception), own_stream(problem.model.device, problem.seed):
        return approximated(problem.model, how, problem.clean[:: 1 + len(problem) // 8])
    return None  # The user's code does not run beside its twins.


def _try_gradient(problem: Problem, points: Tensor, model: AttackedModel) -> Tensor | None:
    with suppress(Exception):
        return _gradient(problem.on(model), points)
    return None


def _gradient(problem: Problem, points: Tensor) -> Tensor:
    """Return the gradient of what `_differenced` gives, on the same draws of any noise."""

    def loss(images: Tensor, runs: Runs, bfloat16: bool) -> tuple[Tensor, Tensor, None]:
        logits = problem.model.query(images)
        return logits, _lead(problem, logits, runs.row), None

    with own_stream(problem.model.device, problem.seed):
        return replace(problem, eight_bit=False).gradient(points, loss)


def _differenced(problem: Problem, points: Tensor) -> Tensor:
    model, parts = problem.model, []
    with own_stream(model.device, problem.seed), torch.no_grad():
        for rows in torch.arange(len(points)).to(problem.index).split(model.batch_for(points)):
            parts.append(_lead(problem, model.query(points[rows]), rows))
    return torch.cat(parts)


def _lead(problem: Problem, logits: Tensor, rows: Tensor) -> Tensor:
    """Return what the gradient and the finite differences are both taken of."""
    return -problem.criterion.margin(logits, problem.labels[rows]).mean(0)


def _margin(problem: Problem, points: Tensor) -> Tensor:
    with own_stream(problem.model.device, problem.seed):
        return problem.criterion.margin(problem.model.logits(points), problem.labels).mean(0)


def _agree(own: Tensor, other: Tensor | None) -> bool:
    return other is None or bool((_cosine(own, other) > _SAME_DIRECTION).all())


def _cosine(one: Tensor, other: Tensor) -> Tensor:
    one, other = precise(one.flatten(1)), precise(other.flatten(1))
    return functional.cosine_similarity(one, other, 1, torch.finfo(one.dtype).tiny)
