"""Runs the attack that a spec names on a pool of images, before the judge."""

from functools import cached_property

import torch
from torch import Tensor

from ompcli.attacks import masking
from ompcli.attacks.audit import Findings, audit
from ompcli.attacks.pgd import pgd
from ompcli.attacks.problem import Problem
from ompcli.attacks.reference import autoattack
from ompcli.attacks.square import square
from ompcli.core.draws import Draws, own_stream
from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.evaluation.judge import Verdict
from ompcli.models.attacked import AttackedModel
from ompcli.threat import threat_model

_PROBE = 32
_QUERIES_WITHOUT_GRADIENT = 1000


class Attacker:
    """One attack on one model. The masking check runs once, on `probed` and the first images."""

    def __init__(self, spec: AttackSpec, seed: int, probed: AttackedModel, split: Split) -> None:
        self.spec, self._seed, self._probed, self._split = spec, seed, probed, split
        self._findings: Findings | None = None

    def attack(
        self,
        target: AttackedModel,
        pool: Split,
        clean_logits: Tensor,
        sibling: bool = False,
        slope: Tensor | None = None,
    ) -> Verdict:
        """Attack a pool. With `sibling`, the last call was on another path and the same pool.

        `slope` is the first step's gradient, if it is known.
        """
        spec, problem = self.spec, self._problem(target, pool)
        verdict = Verdict(problem, clean_logits)
        if spec.eps == 0:
            return verdict
        if not spec.is_thorough:
            _gradient_runs(problem, verdict, spec, slope)
        elif spec.attack == "audit" or (spec.attack == "black-box" and target.has_gradients):
            earlier = self._findings if sibling else None
            self._findings = audit(problem, verdict, lambda: self._signs, earlier)
            verdict.blind, verdict.signs = self._findings.blind, self._findings.signs
        elif len(rows := verdict.open_rows()) and spec.attack == "black-box":
            verdict.submit("square", rows, square(problem[rows]))
        elif len(rows):
            members, _, classes = clean_logits.shape
            variant = "rand" if target.is_noisy or members > 1 else "standard"
            found = autoattack(problem[rows], spec.norm, variant, classes, self._seed)
            verdict.submit(variant, rows, found)
        return verdict

    @cached_property
    def _signs(self) -> list[str]:
        device = self._probed.device
        with own_stream(device, self._seed):
            return masking.signs(self._problem(self._probed, self._split[:_PROBE].to(device)))

    def _problem(self, target: AttackedModel, pool: Split) -> Problem:
        spec, draws = self.spec, Draws(self._seed, pool.index)
        threat = threat_model(spec.norm, spec.eps)
        return Problem(target, pool.images(), pool.labels, draws, threat, spec.eight_bit)


def attack_once(target: AttackedModel, images: Split, spec: AttackSpec, seed: int) -> Verdict:
    """Attack a few images, all in one pool."""
    pool = images.to(target.device)
    with own_stream(target.device, seed):
        logits = target.logits(pool.images())
        return Attacker(spec, seed, target, images).attack(target, pool, logits)


def _gradient_runs(
    problem: Problem, verdict: Verdict, spec: AttackSpec, slope: Tensor | None
) -> None:
    """FGSM, or PGD with its restarts."""
    # Under the "last" rule no image is dropped, and the clean one is not a candidate.
    last = spec.keep == "last"
    everything = torch.arange(len(problem), device=problem.labels.device)
    invalid = torch.zeros_like(verdict.blind)
    # Where the gradient was zero, the default PGD has one more run, from a random point.
    for restart in range(spec.restarts + (spec.attack == "pgd" and not last)):
        rows = everything if last else verdict.open_rows()
        rows = rows if restart < spec.restarts else rows[verdict.blind[rows]]
        if len(rows) == 0:
            break
        known = None if restart or slope is None else slope[rows]
        proposal = pgd(problem[rows], spec, restart, known)
        verdict.submit(spec.attack, rows, proposal.images, forced=last and restart == 0)
        verdict.blind[rows] = proposal.blind & (verdict.blind[rows] | (restart == 0))
        invalid[rows] |= proposal.invalid
    # A gradient that is not a number says nothing of the image, so it must not count as a defence.
    rows = verdict.open_rows()
    if spec.protocol == "default" and len(rows := rows[invalid[rows]]):
        verdict.submit("square", rows, square(problem[rows], _QUERIES_WITHOUT_GRADIENT))
