"""Attacks propose, and this judges: every candidate is checked and scored again in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.attacks.pgd import pgd
from ompcli.data.split import Split
from ompcli.draws import Draws
from ompcli.errors import OmpError
from ompcli.specs import AttackSpec
from ompcli.targets.target import Target
from ompcli.threat import Threat, threat_model

_POOL_BATCHES = 16
"""Batches attacked together: enough to refill as images fall, few enough to bound the memory."""
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Verdict:
    """A pool of images after an attack."""

    images: Tensor
    logits: Tensor
    """[members, images, classes], computed by the judge."""
    blind: Tensor


def pools(target: Target, split: Split) -> Iterator[tuple[slice, Split]]:
    """Yield the split in pieces on the target's device, each with its rows."""
    size = _POOL_BATCHES * target.batch_for(split.pixels)
    for start in range(0, len(split), size):
        rows = slice(start, start + size)
        yield rows, split[rows].to(target.device)


def check_candidates(candidates: Tensor, clean: Tensor, threat: Threat) -> None:
    """Refuse to score anything outside the ball or outside 0 to 1. A NaN is outside both."""
    inside = threat.distance(candidates, clean) <= threat.eps * (1 + 10 * _ROUNDING) + _ROUNDING
    inside &= ((candidates >= 0) & (candidates <= 1)).flatten(1).all(1)
    if not inside.all():
        raise OmpError(
            f"the attack left its radius or the range 0 to 1 on {int((~inside).sum())} images, "
            "so no figure is given: please report this fault"
        )


def judge_attack(
    target: Target, pool: Split, clean_logits: Tensor, spec: AttackSpec, seed: int
) -> Verdict:
    """Attack a pool, and keep for each image the worst candidate that the spec allows."""
    clean, labels, draws = pool.images(), pool.labels, Draws(seed, pool.index)
    images, logits = clean.clone(), clean_logits.to(target.device, copy=True)
    blind = torch.zeros_like(labels, dtype=torch.bool)
    # Under the "last" rule no image is dropped, and the clean one is not a candidate.
    last = spec.keep == "last"
    # Where the gradient was zero, the default PGD has one more run, from a random point.
    runs = spec.restarts + (spec.attack == "pgd" and not last)
    for restart in range(runs if spec.eps > 0 else 0):
        forced = last and restart == 0
        in_play = last | ~target.settled(logits, labels)
        rows = (in_play if restart < spec.restarts else in_play & blind).nonzero()[:, 0]
        if len(rows) == 0:
            break
        wanted = labels[rows]
        proposal = pgd(target, clean[rows], wanted, spec, draws[rows], restart)
        check_candidates(proposal.images, clean[rows], threat_model(spec.norm, spec.eps))
        scored = target.logits(proposal.images)
        worse = forced | (target.harm(scored, wanted) >= target.harm(logits[:, rows], wanted))
        images[rows[worse]], logits[:, rows[worse]] = proposal.images[worse], scored[:, worse]
        blind[rows] = proposal.blind & (blind[rows] | (restart == 0))
    return Verdict(images, logits, blind)
