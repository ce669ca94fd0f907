"""The audit: attacks in stages, which spend their steps where an image can still fall."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ompcli.attacks import masking
from ompcli.attacks.audit import schedule
from ompcli.attacks.audit.multitargeted import CLASSES_AT_ONCE, Pairs
from ompcli.attacks.audit.rounds import play_within, share_best
from ompcli.attacks.audit.siblings import Findings, inherit
from ompcli.attacks.audit.spending import Yields, spend
from ompcli.attacks.base import Attack
from ompcli.attacks.bpda import can_soften
from ompcli.attacks.criteria import Targeted
from ompcli.attacks.problem import Problem
from ompcli.attacks.rules import Falling
from ompcli.attacks.square import QUERIES, square
from ompcli.attacks.verifier import Verifier
from ompcli.core.options import AttackOptions
from ompcli.models.attacked import AttackedModel

_PROBES = 12
_FEWEST_CLASSES = 3
"""At the lowest effort. An image gets one more for each 0.05 of effort."""
_ALMOST_NOTHING = 0.05
"""An audit that breaks less than this share of the right images must show that it could."""
_LONG_SQUARE = 1000
"""With so many queries, Square beats a gradient that sees only a part of the model."""
_ERASING = 0.5
"""The change per pixel at which any image can be made grey."""


class Audit(Attack):
    title = "audit"
    options = ("effort", "target")
    descends = uses_clean_gradient = True
    _earlier: Findings | None = None

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        effort = options["effort"]
        return {"title": f"low-effort {cls.title}" if effort < 1 else cls.title, "effort": effort}

    def hands_on(self, model: AttackedModel) -> bool:
        return True

    def screen(self, problem: Problem, verifier: Verifier) -> None:
        """Take over what the last path's audit found, and run a short PGD on the other images."""
        rows = verifier.open_rows()
        if self._earlier:
            self._inherited = pairs = inherit(verifier, self._earlier)
            for each in schedule.OTHER_PATHS:
                play_within(verifier, pairs, each, self._scale, self._earlier.paths)
            rows = verifier.open_rows(rows[~torch.isin(rows, pairs.image)])
        _open(verifier, rows)

    def run(self, problem: Problem, verifier: Verifier) -> None:
        check = masking.check_gradient(verifier, _PROBES)
        problem.report(0.3)
        if check.stand_in:
            with verifier.through(check.stand_in, "BPDA") as inner:
                _open(inner, inner.open_rows())
                self._search(inner, None)
        earlier, self._earlier = self._earlier, None
        if check.own_is_useful:
            self._earlier = self._search(verifier, earlier)
        masking.mark_masked(verifier, check)
        _check_large_radius(verifier, check.stand_in or problem.model)
        rows = verifier.open_rows(verifier.masked.nonzero()[:, 0])
        self._square(verifier, rows, None if masking.LARGE_RADIUS in verifier.signs else check)

    def method(self, model: AttackedModel) -> str:
        effort = "" if self.spec.effort == 1 else f", at an effort of {self.spec.effort:g}"
        return (
            "PGD and MultiTargeted, then restarts, longer runs and Square while they pay, and BPDA "
            f"if gradients are masked{effort}; each image's worst case"
        )

    @property
    def _scale(self) -> float:
        """What the gaps of the cheap rounds are multiplied by.

        On a curve every image is near falling, and a pair that is far behind rarely catches up.
        """
        return max(0.5, self.spec.effort**0.5) * (0.6 if self.on_curve else 1)

    def _search(self, verifier: Verifier, earlier: Findings | None) -> Findings:
        """Run the stages that follow the opening PGD."""
        problem, rows = verifier.problem, verifier.open_rows()
        known = [self._inherited] if earlier else []
        if earlier:
            rows = rows[~torch.isin(rows, self._inherited.image)]
        pairs = Pairs.joined([*known, self._choose_pairs(verifier, rows)])
        for each in (schedule.FIRST_LOOK, *schedule.TARGETED):
            play_within(verifier, pairs, each, self._scale)
        pairs = pairs[pairs.still_open(verifier)]
        share_best(verifier, pairs, (pairs.rank() == 0).nonzero()[:, 0])
        problem.report(0.7)

        before = sum(verifier.broken.values())
        rounds = schedule.by_yield(self.spec.effort)
        yields = earlier.yields if earlier else Yields()
        if len(pairs) and not can_soften(problem.model, problem.clean[:2]):
            rounds = [
                replace(r, method="gradient") if r.method == "softened" else r for r in rounds
            ]
        spend(verifier, pairs, rounds, self.spec.effort, yields)
        if problem.model.is_noisy:
            play_within(verifier, pairs, schedule.ON_NOISY, self.spec.effort)
        play_within(verifier, pairs, schedule.LAST_LOOK, self.spec.effort)
        verifier.broken_late += sum(verifier.broken.values()) - before
        return Findings.after(verifier, pairs, yields, earlier)

    def _choose_pairs(self, verifier: Verifier, rows: Tensor) -> Pairs:
        """Return each image's pairs, after one step towards each class.

        Among many classes, a far one may be the easiest to reach (Melamed, Yehudai and Shamir,
        2024). So an image gets further classes for as long as one of the last nine is among its
        nearest after that step.
        """
        ranked = Verifier(verifier.problem, verifier.clean_logits)
        ranked.logits = verifier.logits.clone()  # The order of the classes must not change.
        count = min(CLASSES_AT_ONCE, _FEWEST_CLASSES + int(20 * self.spec.effort))
        found = [Pairs.nearest(ranked, rows, count)]
        play_within(verifier, found[0], schedule.FIRST_LOOK, 1)
        most = min(verifier.logits.shape[-1] - 1, round(5 * self.spec.effort) * CLASSES_AT_ONCE)
        if isinstance(verifier.problem.criterion, Targeted) or verifier.problem.model.is_random:
            return found[0]
        for skip in range(CLASSES_AT_ONCE, most, CLASSES_AT_ONCE):
            pairs = Pairs.joined(found)
            latest = torch.arange(len(pairs), device=rows.device) >= len(pairs) - len(found[-1])
            rows = pairs.image[latest & (pairs.rank() < 3) & (pairs.gap() < 1)].unique()
            if len(rows := verifier.open_rows(rows)) == 0:
                break
            found.append(Pairs.nearest(ranked, rows, CLASSES_AT_ONCE, skip))
            play_within(verifier, found[-1], schedule.FIRST_LOOK, 1)
        pairs = Pairs.joined(found)
        return pairs[pairs.rank() < CLASSES_AT_ONCE]

    def _square(self, verifier: Verifier, rows: Tensor, check: masking.Check | None = None) -> None:
        """Run the whole of Square, on images that no gradient has shown anything of."""
        if len(rows):
            draws = 2 * verifier.problem.model.eot_draws or 1
            queries = max(100, round(QUERIES * self.spec.effort / draws))
            searched = square(verifier.problem[rows], queries)
            if check and queries >= _LONG_SQUARE and not verifier.problem.model.is_noisy:
                masking.clear_masked(verifier, check, rows, searched)
            verifier.submit("Square", rows, searched)


class BlackBox(Audit):
    """The audit of an ONNX file: of its source model if that is at hand, and otherwise Square."""

    title = "black-box"

    def screen(self, problem: Problem, verifier: Verifier) -> None:
        if problem.model.has_gradients:
            return super().screen(problem, verifier)
        return self._square(verifier, verifier.open_rows())

    def run(self, problem: Problem, verifier: Verifier) -> None:
        if problem.model.has_gradients:
            return super().run(problem, verifier)
        verifier.masked[verifier.open_rows()] = True
        return None

    def method(self, model: AttackedModel) -> str:
        if model.has_gradients:
            return super().method(model)
        queries = round(QUERIES * self.spec.effort)
        return f"Square with {queries:,} queries, which is far weaker than an attack with gradients"


def _open(verifier: Verifier, rows: Tensor) -> None:
    if len(rows):
        part = verifier.problem[rows]
        rule = Falling(schedule.OPENING_STEPS)
        points, steepest = part.ascend(part.clean, rule, gradient=part.clean_gradient)
        verifier.submit("PGD", rows, points)
        verifier.zero_gradient[rows] = ~(steepest > 0)


def _check_large_radius(verifier: Verifier, model: AttackedModel) -> None:
    """If almost nothing fell, see that images do at a radius that can erase them."""
    standing = verifier.open_rows()
    right = len(Verifier(verifier.problem, verifier.clean_logits).open_rows())
    if len(standing) <= (1 - _ALMOST_NOTHING) * right or verifier.masked[standing].any():
        return
    rows = masking.probe_rows(verifier, _PROBES // 2)
    part = verifier.problem[rows].on(model)
    eps = part.eps * (_ERASING / part.threat.per_pixel(part.clean, part.eps)).clamp_min(1)
    wide = Verifier(replace(part, eps=eps), model.logits(part.clean))
    for key in range(3):
        if len(left := wide.open_rows()):
            some = wide.problem[left]
            start = some.random_start(f"large radius {key}") if key else some.clean
            wide.submit("PGD", left, some.ascend(start, Falling(30, 0.5)).points)
    if part.criterion.stands(wide.logits, part.labels).float().mean() > 0.5:
        verifier.masked[standing] = True
        verifier.note(masking.LARGE_RADIUS)
