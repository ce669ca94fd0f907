"""What an attack must say, and what it gets when it says nothing."""

from typing import Any, ClassVar

from ompcli.attacks.problem import Problem
from ompcli.attacks.verifier import Verifier
from ompcli.core.options import AttackOptions
from ompcli.core.specs import AttackSpec
from ompcli.models.attacked import AttackedModel


class Attack:
    """One attack with its settings. An instance meets one chunk of images, on each path in turn."""

    title: ClassVar[str]
    """Its name in tables."""
    options: ClassVar[tuple[str, ...]] = ()
    """The tuning options that it reads. One that no chosen attack reads is refused."""
    descends: ClassVar[bool] = False
    """Whether an image that withstands it at one radius need not be attacked at a smaller one."""
    uses_clean_gradient = False
    """Whether it starts with `Problem.clean_gradient`, which the clean pass then provides."""

    def __init__(self, spec: AttackSpec, *, on_curve: bool = False) -> None:
        """`on_curve`: each image comes at the largest radius that `screen` left it standing at."""
        self.spec, self.on_curve = spec, on_curve

    @classmethod
    def settings(cls, options: AttackOptions, eps: float) -> dict[str, Any]:
        """Return the fields of `AttackSpec` that it sets, from the user's options."""
        return {"title": cls.title}

    def hands_on(self, model: AttackedModel) -> bool:
        """Whether each path starts from the examples that were found on the last."""
        return False

    def screen(self, problem: Problem, verifier: Verifier) -> None:
        """Make a cheap first attempt before `run`. On a curve, it finds each image's radius."""

    def run(self, problem: Problem, verifier: Verifier) -> None:
        """Submit candidates for `verifier.open_rows()`. The verifier alone scores them."""
        raise NotImplementedError

    def method(self, model: AttackedModel) -> str:
        """Return how it ran on this model, as a phrase for the notes under a table."""
        return "each image's worst case"
