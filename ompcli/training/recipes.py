"""The training recipes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from torch.nn import Parameter
from torch.optim import SGD, Adam, Optimizer

from ompcli.archs import find_arch
from ompcli.options import TrainOptions, given


@dataclass(frozen=True)
class Adversary:
    """How adversarial training makes its images, in Linf."""

    eps: float
    noise: float
    """The random start lies within this of the image."""
    steps: int
    step_size: float
    reach: float
    """The radius that iterates are projected to."""
    evaluation_mode: bool = False


@dataclass(frozen=True)
class Recipe:
    epochs: int
    lr: float
    batch_size: int
    padding: float
    """The crop's padding, as a share of the image's side."""
    milestones: tuple[float, ...] | None = None
    """Shares of the run after which the rate falls tenfold. None: it rises, then falls to 0."""
    warmup: float = 0.15
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    augment: Literal["crop-flip", "crop", "none"] = "crop-flip"
    adversary: Adversary | None = None
    clean_share: float = 0.0
    """The share of the epochs before the adversary starts."""
    clean_step: bool = False
    """A step on the clean batch before each adversarial one (Algorithm 1)."""
    all_paths: bool = True
    """False: where paths have a tail, each image takes one of them, at the plain network's cost."""
    caps_penalties: bool = True
    """Whether a penalty is held to what the optimiser can follow."""
    as_published: bool = False
    """None of our additions: no mixed precision, validation or recalibration."""

    def optimiser_for(self, parameters: Iterable[Parameter]) -> Optimizer:
        if self.optimiser == "adam":
            return Adam(parameters, self.lr, weight_decay=self.weight_decay)
        return SGD(
            parameters,
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self.nesterov,
        )

    def rate(self, epoch: int, share: float) -> float:
        """Return the learning rate `share` of the way through an epoch, which counts from 0."""
        if self.milestones is not None:
            drops = sum(epoch >= max(1, round(at * self.epochs)) for at in self.milestones)
            return self.lr * 0.1**drops
        done = (epoch + share) / self.epochs
        return self.lr * min(done / self.warmup, (1 - done) / (1 - self.warmup))

    def adversary_in(self, epoch: int) -> Adversary | None:
        return self.adversary if epoch >= int(self.clean_share * self.epochs + 1e-9) else None


_AUTHORS = {
    "vgg": Recipe(200, 0.05, 512, 1 / 8, (60 / 200, 120 / 200, 160 / 200), clean_share=10 / 200),
    "resnet": Recipe(350, 0.1, 512, 1 / 8, (150 / 350, 250 / 350), clean_share=10 / 350),
    # The defence decays its own noise and classifier, and nothing else is decayed.
    "wca": Recipe(600, 0.01, 128, 1 / 8, (1 / 3, 2 / 3), optimiser="adam", weight_decay=0.0),
}
PAPER_RECIPES = {
    name: replace(recipe, clean_step=True, as_published=True) for name, recipe in _AUTHORS.items()
}
_FAST = {
    "vgg": Recipe(25, 0.05, 128, 1 / 8),
    "resnet": Recipe(44, 0.2, 128, 1 / 8),
}
_SHORT_RUN = 24
"""Up to this many epochs a network underfits, and gains from half the padding."""


def make_recipe(options: TrainOptions, eps: float | None, flips: bool) -> Recipe:
    """Return the named recipe for the architecture, with the user's changes."""
    paper = options["recipe"] == "paper"
    family = find_arch(options["arch"]).family
    recipe = replace(
        PAPER_RECIPES["wca" if options["wca"] else family] if paper else _FAST[family],
        augment=options["augment"] or ("crop-flip" if flips else "crop"),
        adversary=_adversary(options["adv"], eps, paper),
        **given({name: dict(options)[name] for name in ("epochs", "lr", "batch_size")}),
    )
    if paper:
        # The authors never trained these wider blocks, which diverge at their rate.
        wider = options["arch"] == "resnet18" or options["omp_at"] is not None
        return replace(recipe, caps_penalties=wider)
    return replace(
        recipe,
        nesterov=True,
        label_smoothing=0.0 if recipe.adversary else 0.1,
        padding=recipe.padding / 2 if recipe.epochs <= _SHORT_RUN else recipe.padding,
        all_paths=options["all_paths"],
    )


def _adversary(kind: str | None, eps: float | None, paper: bool) -> Adversary | None:
    if kind is None:
        return None
    if eps is None:
        eps = 0.013 if paper else 8 / 255
    if kind == "nfgsm":
        # No projection: noise and step together cannot pass 3 eps (de Jorge et al., 2022).
        return Adversary(eps, 2 * eps, 1, eps, 3 * eps, evaluation_mode=paper)
    return Adversary(eps, eps, 7, 0.01 if paper else eps / 4, eps, evaluation_mode=paper)
