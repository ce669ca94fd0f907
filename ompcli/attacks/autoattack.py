"""AutoAttack (Croce and Hein, 2020), from its reference code."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ompcli.attacks.base import Attack
from ompcli.attacks.problem import Problem
from ompcli.attacks.verifier import Verifier
from ompcli.core.devices import exact_float32
from ompcli.core.errors import needing
from ompcli.core.options import AttackOptions
from ompcli.models.attacked import AttackedModel

_PARTS = {
    "apgd-ce": ("APGD-CE", 2, 100),
    "apgd-dlr": ("APGD-DLR", 3, 100),
    "apgd-t": ("APGD-T", 4, 900),
    "fab-t": ("FAB-T", 2, 1800),
    "square": ("Square", 2, 5000),
}
"""Each attack's name, the classes that its loss needs, and its most calls of the model."""


class AutoAttack(Attack):
    title = "AutoAttack"

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        needing("pyautoattack", "autoattack")  # Now, and not after an hour of other attacks.
        return super().settings(options, eps)

    def run(self, problem: Problem, verifier: Verifier) -> None:
        members, _, classes = verifier.clean_logits.shape
        self._random = problem.model.is_noisy or members > 1
        queried = _Queried(problem.model)
        reference = self._reference(queried, problem, classes)
        parts = [name for name in reference.attacks_to_run if classes >= _PARTS[name][1]]
        for place, name in enumerate(parts):
            stage, _, calls = _PARTS[name]
            rows = verifier.open_rows()
            batches = rows.split(problem.model.batch_for(problem.clean, 1)) if len(rows) else ()
            for number, rows in enumerate(batches):
                start, width = place + number / len(batches), 1 / len(batches)
                most = calls * reference.apgd.eot_iter
                queried.follow(problem.report, start / len(parts), width / len(parts), most)
                with exact_float32():
                    found = self._propose(reference, name, problem[rows])
                verifier.submit(stage, rows, problem[rows].project(found.detach().nan_to_num()))

    def method(self, model: AttackedModel) -> str:
        return (
            "the reference code, each image's worst case; on a random model or several paths, its "
            "variant for random models"
            if model.is_noisy or model.members > 1
            else "the reference code, in its standard variant; each image's worst case"
        )

    def _reference(self, queried: nn.Module, problem: Problem, classes: int) -> Any:
        reference = needing("pyautoattack", "autoattack").AutoAttack(
            queried,
            norm=self.spec.norm.capitalize(),
            eps=self.spec.eps,
            version="rand" if self._random else "standard",
            device=problem.model.device,
            seed=problem.seed % 2**32,
        )
        for part in (reference, reference.apgd, reference.apgd_targeted):
            part.logger = logging.Logger("autoattack", logging.CRITICAL)
        for part in (reference.apgd_targeted, reference.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)
        return reference

    def _propose(self, reference: Any, name: str, problem: Problem) -> Tensor:
        clean = problem.clean.contiguous()
        if self._random:
            # Its own loop hands back the clean image unless a single draw falls.
            reference.apgd.loss = name.removeprefix("apgd-")
            return reference.apgd.perturb(clean, problem.labels, best_loss=True)
        reference.attacks_to_run = [name]
        return reference.run_standard_evaluation(clean, problem.labels, batch_size=len(clean))[0]


class _Queried(nn.Module):
    """The model as its users meet it: one answer a query, from a random member and draw."""

    def __init__(self, model: AttackedModel) -> None:
        super().__init__()
        self.model, self._calls = model, 0
        self._report: Callable[[], None] = lambda: None

    def follow(
        self, report: Callable[[float], None], start: float, width: float, most: int
    ) -> None:
        """Report progress from `start` to `start + width` over the next `most` calls."""
        self._calls = 0
        self._report = lambda: report(start + width * min(1, self._calls / most))

    def forward(self, images: Tensor) -> Tensor:
        self._calls += 1
        if self._calls % 10 == 0:
            self._report()
        # The reference code takes views of gradients, which channels-last ones have none of.
        if images.requires_grad:
            images = images.view_as(images)
            images.register_hook(torch.Tensor.contiguous)
        logits = self.model.query(images)
        members = torch.randint(len(logits), (len(images),), device=images.device)
        logits = logits[members, torch.arange(len(images), device=images.device)]
        # It cannot take a zero gradient that is missing altogether.
        return logits if logits.requires_grad else logits + 0 * images.flatten(1)[:, :1]
