"""PGD (Madry et al., 2018), by our rules or a paper's."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ompcli.attacks import masking
from ompcli.attacks.base import Attack
from ompcli.attacks.problem import Problem, drawn_loss
from ompcli.attacks.protocols import LOSS_NAMES, protocol_settings, titled
from ompcli.attacks.rules import Falling, Fixed, Rule
from ompcli.attacks.square import square_where_not_a_number
from ompcli.attacks.verifier import Verifier
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, given
from ompcli.core.radius import format_radius, parse_radii
from ompcli.models.attacked import AttackedModel
from ompcli.threats import find_threat

_PROBES = 6
_ALIKE = 0.15
"""Two paths are alike if, on the median image, their margins differ by less than this share of the
margin that the last path's example gains."""
_FEWEST = 8
"""Fewer standing images than this cannot show that two paths are alike."""
_NEAR = 0.1
"""On such a path, an image is attacked again if the margin left is below this share of the margin
gained, plus the difference between the paths."""


class _Examples(NamedTuple):
    """What the attack on one path leaves for the next."""

    images: Tensor
    margins: Tensor
    """[2, images]: when clean, and at `images`."""
    stood: Tensor
    """The rows that had every step."""


class Pgd(Attack):
    options: ClassVar[tuple[str, ...]] = (
        "protocol",
        "loss",
        "steps",
        "step_size",
        "restarts",
        "target",
    )
    descends = True
    _earlier: _Examples | None = None

    @property
    def uses_clean_gradient(self) -> bool:  # type: ignore[override]
        return not self.spec.random_start

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        tuning = {"steps": options["steps"], "restarts": options["restarts"]}
        settings = protocol_settings(options, eps) | given(tuning | {"step_size": _size(options)})
        return titled(f"PGD-{settings['steps']}", settings)

    def rule(self) -> Rule:
        spec = self.spec
        return Falling(spec.steps) if spec.step_size is None else Fixed(spec.steps, spec.step_size)

    def hands_on(self, model: AttackedModel) -> bool:
        """Only the default does. A paper's protocol or a tuned attack is run as it is."""
        spec = self.spec
        is_default = (spec.attack, spec.keep, spec.loss) == ("pgd", "worst", "margin")
        return is_default and spec.step_size is None and spec.restarts == 1 and not model.is_noisy

    def screen(self, problem: Problem, verifier: Verifier) -> None:
        rows = _after(self._earlier, verifier) if self._earlier else None
        self._attack(problem, verifier, rows)
        if self.hands_on(problem.model):
            margins = torch.stack(verifier.margins())
            self._earlier = _Examples(verifier.images.clone(), margins, verifier.open_rows())

    def _attack(self, problem: Problem, verifier: Verifier, among: Tensor | None = None) -> None:
        spec, last = self.spec, self.spec.keep == "last"
        invalid = torch.zeros_like(verifier.zero_gradient)
        # Under the "last" rule no image is dropped, and the clean one is not a candidate.
        everything = torch.arange(len(problem)).to(problem.index)
        # Where the gradient was zero, our rules allow one more run, from a random point.
        for restart in range(spec.restarts + (not last)):
            rows = everything if last else verifier.open_rows(among)
            if restart == spec.restarts:
                rows = rows[verifier.zero_gradient[rows]]
            if len(rows) == 0:
                break
            points, steepest = self._ascend(problem[rows], restart)
            verifier.submit(spec.attack, rows, points, forced=last and restart == 0)
            still = verifier.zero_gradient[rows] | (restart == 0)
            verifier.zero_gradient[rows] = ~(steepest > 0) & still
            invalid[rows] |= steepest.isnan()
        if spec.protocol == "default":
            square_where_not_a_number(verifier, invalid.nonzero()[:, 0])

    def run(self, problem: Problem, verifier: Verifier) -> None:
        """Check the gradient on a few survivors, and attack again if there is a better one."""
        if self.spec.keep == "last":
            return
        check = masking.check_gradient(verifier, _PROBES)
        if check.stand_in:
            with verifier.through(check.stand_in, "BPDA") as inner:
                self._attack(inner.problem, inner)
        masking.mark_masked(verifier, check)

    def method(self, model: AttackedModel) -> str:
        spec = self.spec
        parts = [f"on {LOSS_NAMES[spec.loss]}", self._steps()]
        if spec.random_start:
            parts.append("a random start")
        if spec.restarts > 1:
            parts.append(f"{spec.restarts} runs")
        return ", ".join([*parts, f"each image's {spec.keep} iterate"])

    def _steps(self) -> str:
        size, eps = self.spec.step_size, self.spec.eps
        if size is None:
            return "steps that fall from twice the radius"
        share, usual = (
            ("quarter", eps / 4) if self.spec.protocol == "madry" else ("tenth", eps / 10)
        )
        if self.spec.protocol in ("madry", "wca") and size == usual:
            return f"steps of a {share} of the radius"
        return f"steps of {format_radius(size)}"

    def _ascend(self, problem: Problem, restart: int) -> tuple[Tensor, Tensor]:
        spec = self.spec
        if spec.random_start or restart:
            start, gradient = problem.random_start(f"start {restart}"), None
        else:
            start, gradient = problem.clean, problem.clean_gradient
        return problem.ascend(
            start,
            self.rule(),
            drawn_loss(problem, spec, f"gradient {restart}"),
            exact=spec.protocol != "default" or spec.steps == 1,
            keep_last=spec.keep == "last" or spec.steps == 1,
            gradient=gradient,
            draws=spec.gradient_draws,
        )


def _after(earlier: _Examples, verifier: Verifier) -> Tensor:
    """Try the last path's examples, and return the rows that need an attack of their own.

    Paths that differ only in their classifier have much the same margins, so an image that is far
    from falling on one is so on the next.
    """
    rows = verifier.open_rows()
    verifier.submit("other paths", rows, earlier.images[rows])
    clean, left = margins = torch.stack(verifier.margins())
    gained, difference = clean - left, (margins - earlier.margins).abs().amax(0)
    stood = rows[torch.isin(rows, earlier.stood) & (gained[rows] > 0)]
    # One image's margins may agree by chance, so the paths are judged on all of them.
    if 2 * (difference < _ALIKE * gained)[stood].sum() <= max(len(earlier.stood), _FEWEST):
        return rows
    far = stood[(left > _NEAR * gained + difference)[stood]]
    return rows[~torch.isin(rows, far)]


def _size(options: AttackOptions) -> float | None:
    if options["step_size"] is None:
        return None
    sizes = parse_radii(
        options["step_size"], per_pixel=find_threat(options["norm"]).bounds_each_pixel
    )
    if len(sizes) != 1 or sizes[0] == 0:
        raise InputError("--step-size takes one value above 0, such as 2/255")
    return sizes[0]
