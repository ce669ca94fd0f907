"""FGSM (Goodfellow, Shlens and Szegedy, 2015): the optimum of the loss's linear approximation."""

from typing import Any

import torch

from ompcli.attacks.base import Attack
from ompcli.attacks.problem import Problem, drawn_loss
from ompcli.attacks.protocols import LOSS_NAMES, protocol_settings, titled
from ompcli.attacks.square import square_where_not_a_number
from ompcli.attacks.verifier import Verifier
from ompcli.core.options import AttackOptions
from ompcli.models.attacked import AttackedModel


class Fgsm(Attack):
    options = ("protocol", "loss", "target")
    uses_clean_gradient = True

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        one_step = {"steps": 1, "step_size": eps, "random_start": False}
        return titled("FGSM", protocol_settings(options, eps) | one_step)

    def run(self, problem: Problem, verifier: Verifier) -> None:
        spec, last = self.spec, self.spec.keep == "last"
        rows = torch.arange(len(problem)).to(problem.index) if last else verifier.open_rows()
        if len(rows) == 0:
            return
        part = problem[rows]
        gradient = part.clean_gradient
        if gradient is None:
            gradient = part.gradient(part.clean, drawn_loss(part, spec, "gradient 0"))
        points = part.threat.linear_optimum(gradient.nan_to_num(), part.clean, part.eps)
        verifier.submit("fgsm", rows, points, forced=last)
        steepest = gradient.abs().flatten(1).amax(1)
        verifier.zero_gradient[rows] = (steepest == 0) | ~steepest.isfinite()
        if spec.protocol == "default":
            square_where_not_a_number(verifier, rows[~steepest.isfinite()])

    def method(self, model: AttackedModel) -> str:
        return f"on {LOSS_NAMES[self.spec.loss]}, each image's {self.spec.keep} iterate"
