"""The training recipes."""

from dataclasses import dataclass, replace
from typing import Literal

from ompcli.archs import find_arch
from ompcli.archs.libraries import is_foreign
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions, given
from ompcli.core.specs import Activation
from ompcli.training.adversary import Adversary
from ompcli.training.iaat import Iaat
from ompcli.training.trades import Trades


@dataclass(frozen=True)
class Recipe:
    epochs: int
    lr: float
    batch_size: int
    padding: float = 1 / 8
    """The crop's padding, as a share of the image's side."""
    milestones: tuple[float, ...] | None = None
    """Shares of the run after which the rate falls tenfold. None: it rises, then falls to 0."""
    warmup: float = 0.15
    optimiser: Literal["sgd", "adam", "muon"] = "sgd"
    """Muon takes the hidden convolutions, and leaves the rest to SGD."""
    travel: float = 1.2
    """Muon's peak turn, in radians, times the root of the number of steps."""
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    activation: Activation = "relu"
    augment: Literal["crop-flip", "crop", "none"] = "crop-flip"
    adversary: Adversary | None = None
    clean_share: float = 0.0
    """The share of the epochs before the adversary starts."""
    finish: Adversary | None = None
    """Takes over from the adversary for the last epochs."""
    finish_share: float = 0.25
    clean_step: bool = False
    """A step on the clean batch before each adversarial one (Algorithm 1)."""
    all_paths: bool = True
    """False: where layers follow the paths, each batch is split across them, to save passes."""
    caps_penalties: bool = True
    """Whether a penalty's weight is capped where a step on it would overshoot."""
    as_published: bool = False
    """None of our additions: no mixed precision, validation or recalibration."""

    def rate(self, epoch: int, share: float) -> float:
        """Return the learning rate `share` of the way through an epoch, which counts from 0."""
        if self.milestones is not None:
            drops = sum(epoch >= max(1, round(at * self.epochs)) for at in self.milestones)
            return self.lr * 0.1**drops
        done = (epoch + share) / self.epochs
        return self.lr * min(done / self.warmup, (1 - done) / (1 - self.warmup))

    def adversary_in(self, epoch: int) -> Adversary | None:
        if self.finish and epoch >= int((1 - self.finish_share) * self.epochs):
            return self.finish
        return self.adversary if epoch >= int(self.clean_share * self.epochs + 1e-9) else None


_AUTHORS = {
    "vgg": Recipe(
        200, 0.05, 512, milestones=(60 / 200, 120 / 200, 160 / 200), clean_share=10 / 200
    ),
    "resnet": Recipe(350, 0.1, 512, milestones=(150 / 350, 250 / 350), clean_share=10 / 350),
    # The defence decays its own noise and classifier, and nothing else is decayed.
    "wca": Recipe(600, 0.01, 128, milestones=(1 / 3, 2 / 3), optimiser="adam", weight_decay=0.0),
}
PAPER_RECIPES = {
    name: replace(recipe, clean_step=True, as_published=True) for name, recipe in _AUTHORS.items()
}
FAST_RECIPES = {
    "vgg": Recipe(25, 0.05, 128, optimiser="muon"),
    "resnet": Recipe(44, 0.2, 128, optimiser="muon"),
    "pretrained": Recipe(10, 0.01, 32, optimiser="adam", travel=0.2),
}
_ADAM = {"lr": 1e-3, "weight_decay": 0.05}
_SHORT_RUN = 24
"""Up to this many epochs a network underfits, and gains from half the padding."""


def make_recipe(options: TrainOptions, flips: bool) -> Recipe:
    """Return the named recipe for the architecture, with the user's changes."""
    paper = options["recipe"] == "paper"
    family = "pretrained" if is_foreign(options["arch"]) else find_arch(options["arch"]).family
    if paper and family == "pretrained":
        raise InputError(f"the papers have no recipe for {options['arch']}: drop --recipe")
    recipe = PAPER_RECIPES["wca" if options["wca"] else family] if paper else FAST_RECIPES[family]
    if not paper and (options["optimiser"] or recipe.optimiser) == "adam":
        recipe = replace(recipe, **_ADAM)  # type: ignore[arg-type]
    if options["adv"] and not paper and family != "pretrained":
        recipe = replace(recipe, activation="silu")
    changes = ("epochs", "lr", "batch_size", "optimiser", "activation")
    recipe = replace(
        recipe,
        augment=options["augment"] or ("crop-flip" if flips else "crop"),
        adversary=_adversary(options["adv"], options),
        finish=_adversary(options["finish"], options),
        travel=recipe.travel * (options["lr"] or recipe.lr) / recipe.lr,
        **given({name: dict(options)[name] for name in changes}),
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


_ADVERSARIES = {"pgd": (Adversary, 7), "trades": (Trades, 10), "iaat": (Iaat, 10)}
"""Each with its authors' number of steps."""


def _adversary(name: str | None, options: TrainOptions) -> Adversary | None:
    if name is None:
        return None
    paper = options["recipe"] == "paper"
    eps = (0.013 if paper else 8 / 255) if options["eps"] is None else float(options["eps"])
    if name == "nfgsm":
        # No projection: noise and step together cannot pass 3 eps (de Jorge et al., 2022).
        return Adversary(eps, 1, eps, noise=2, reach=3, as_published=paper)
    kind, usual = _ADVERSARIES[name]
    steps = options["adv_steps"] or usual
    step_size = 0.01 if paper else eps * max(1 / 4, 1.75 / steps)
    return kind(eps, steps, step_size, as_published=paper)
