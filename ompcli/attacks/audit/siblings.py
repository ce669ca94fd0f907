"""Starts the audit of one path from what was found on the last."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ompcli.attacks.audit.multitargeted import Pairs, margins
from ompcli.attacks.audit.spending import Yields
from ompcli.attacks.verifier import Verifier

_REPEAT_FROM, _AFRESH_FROM = 0.1, 0.25
"""A pair's rounds are repeated on the next path if its margin there differs by more than 10% of
the margin that it had gained. Past 25%, its image is audited from scratch."""


@dataclass(frozen=True)
class Findings:
    """What the audit of a path leaves for the next."""

    images: Tensor
    pairs: Pairs
    yields: Yields
    paths: int
    """How many have been audited."""

    @staticmethod
    def after(
        verifier: Verifier, pairs: Pairs, yields: Yields, earlier: "Findings | None"
    ) -> "Findings":
        """An image that has fallen keeps the pairs of the last path on which it stood."""
        standing = pairs[pairs.still_open(verifier)]
        if earlier is None:
            return Findings(verifier.images, standing, yields, 1)
        kept = earlier.pairs[~earlier.pairs.still_open(verifier)]
        return Findings(verifier.images, Pairs.joined([standing, kept]), yields, earlier.paths + 1)


def inherit(verifier: Verifier, earlier: Findings) -> Pairs:
    """Try another path's examples, and return those of its pairs that say something here.

    Paths that differ only in their classifier have much the same margins.
    """
    problem, rows = verifier.problem, verifier.open_rows()
    verifier.submit("other paths", rows, earlier.images[rows])
    theirs = earlier.pairs[earlier.pairs.still_open(verifier)]
    if len(theirs) == 0:
        return theirs
    logits = verifier.submit("other paths", theirs.image, theirs.points)
    clean, now = (
        margins(problem, each, theirs.image, theirs.target)
        for each in (verifier.clean_logits[:, theirs.image], logits)
    )
    ours = replace(theirs, clean_margin=clean, margin=now)
    moved = torch.maximum((now - theirs.margin).abs(), (clean - theirs.clean_margin).abs())
    difference = moved.nan_to_num(torch.inf, torch.inf).amax(1)
    gained = (clean - now).amax(1).clamp_min(now.amin(1))
    ours.rounds[difference > _REPEAT_FROM * gained] = 0
    return ours[~torch.isin(ours.image, ours.image[difference > _AFRESH_FROM * gained])]
