"""The training recipes."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ompcli.archs import find_arch
from ompcli.archs.base import Arch
from ompcli.archs.libraries import is_foreign
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions, given
from ompcli.core.specs import Activation, Augmentation, Optimiser
from ompcli.threats import find_threat
from ompcli.training.adversary import Adversary, usual_step
from ompcli.training.iaat import Iaat
from ompcli.training.trades import Trades

_LARGEST_RELATIVE_RATE = 0.2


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
    optimiser: Optimiser = "sgd"
    """Muon leaves all but the hidden convolutions to SGD. LAMB leaves vectors to AdamW."""
    relative_lr: float = 1.2
    """Muon's or LAMB's peak step over a layer's norm, times the root of the number of steps."""
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 5e-4
    label_smoothing: float = 0.0
    activation: Activation = "relu"
    augment: Augmentation = "crop-flip"
    adversary: Adversary | None = None
    clean_share: float = 0.0
    """The share of the epochs before the adversary starts."""
    radius_warmup: float = 0.0
    """The share of the epochs over which the radius grows to its size. None of them is kept."""
    awp: float = 0.0
    """AWP's gamma: the weights' perturbation, over each layer's norm."""
    weight_average: float = 0.0
    """The span of the weight average, as a share of the steps so far. 0: no average."""
    extra_share: float = 0.0
    """The share of each batch that is drawn from the extra images."""
    finish: Adversary | None = None
    """Takes over from the adversary for the last epochs."""
    finish_share: float = 0.25
    freeze: bool = False
    """Whether only the head trains."""
    clean_step: bool = False
    """A step on the clean batch before each adversarial one (Algorithm 1)."""
    all_paths: bool = True
    """False: where layers follow the paths, each batch is split across them, to save passes."""
    caps_penalties: bool = True
    """Whether a penalty's weight is capped where a step on it would overshoot."""
    calibration_images: int = 512
    """The images from which BatchNorm's statistics are estimated before each validation."""
    standard_errors: float = 1.0
    """An earlier epoch is kept only if it leads on validation by this many standard errors."""
    as_published: bool = False
    """None of our additions: no mixed precision, validation or recalibration."""
    precision: Literal["bfloat16", "float32"] | None = None
    """None: bfloat16 where the hardware has it, unless the recipe is as published."""

    def rate(self, epoch: int, share: float) -> float:
        """Return the learning rate `share` of the way through an epoch, which counts from 0."""
        if self.milestones is not None:
            drops = sum(epoch >= max(1, round(at * self.epochs)) for at in self.milestones)
            return self.lr * 0.1**drops
        done = (epoch + share) / self.epochs
        return self.lr * min(done / self.warmup, (1 - done) / (1 - self.warmup))

    def relative_rate(self, steps: int) -> float:
        """Return Muon's or LAMB's peak step, as a fraction of a layer's norm."""
        return min(_LARGEST_RELATIVE_RATE, self.relative_lr / steps**0.5)

    def adversary_in(self, epoch: int) -> Adversary | None:
        if self.finish and epoch >= int((1 - self.finish_share) * self.epochs):
            return self.finish
        return None if epoch < int(self.clean_share * self.epochs + 1e-9) else self.adversary

    def radius_share(self, epoch: int) -> float:
        """Return the share of the full radius at which an epoch trains."""
        return (epoch + 1) / max(epoch + 1, self.radius_warmup * self.epochs)

    def is_warming_up(self, epoch: int) -> bool:
        """Whether an epoch, which counts from 0, trains below the full radius."""
        return epoch + 1 < self.radius_warmup * self.epochs


_FINE_TUNING = Recipe(10, 0.01, 32, optimiser="lamb", relative_lr=0.2)
_PUBLISHED: dict[str, Any] = {"clean_step": True, "as_published": True}
# The defence decays its own noise and classifier, and nothing else is decayed.
WCA_PAPER_RECIPE = Recipe(
    600, 0.01, 128, milestones=(1 / 3, 2 / 3), optimiser="adam", weight_decay=0.0, **_PUBLISHED
)
_OMP_CLEAN_EPOCHS = 10
_ADAPTIVE = ("adam", "lamb")
_SHORT_RUN = 24
"""Up to this many epochs a network underfits, and gains from half the padding."""


_SET_BY_OPTIONS = (
    *("epochs", "lr", "batch_size", "optimiser", "activation", "precision", "weight_decay"),
    *("radius_warmup", "awp", "weight_average", "extra_share", "freeze"),
)


def make_recipe(options: TrainOptions, flips: bool) -> Recipe:
    """Return the named recipe for the architecture, with the user's changes."""
    paper = options["recipe"] == "paper"
    if options["adv_noise"] is not None and not _is_nfgsm(options["adv"], options):
        raise InputError("--adv-noise is N-FGSM's, which this run does not take: use --adv nfgsm")
    arch = None if is_foreign(options["arch"]) else find_arch(options["arch"])
    recipe = _paper_recipe(arch, options) if paper else _fast_recipe(arch, options)
    # The features of unchanged images are computed only once.
    unchanged = options["freeze"] and not options["adv"]
    recipe = replace(
        recipe,
        augment=options["augment"] or ("none" if unchanged else "crop-flip" if flips else "crop"),
        adversary=_adversary(options["adv"], options),
        finish=_adversary(options["finish"], options),
        relative_lr=recipe.relative_lr * (options["lr"] or recipe.lr) / recipe.lr,
        **given({name: dict(options)[name] for name in _SET_BY_OPTIONS}),
    )
    if paper:
        return recipe
    return replace(
        recipe,
        nesterov=True,
        label_smoothing=0.0 if recipe.adversary else 0.1,
        padding=recipe.padding / 2 if recipe.epochs <= _SHORT_RUN else recipe.padding,
        all_paths=options["all_paths"],
    )


def _fast_recipe(arch: Arch | None, options: TrainOptions) -> Recipe:
    """Return the default recipe. No `arch` stands for a library's pretrained network."""
    recipe = Recipe(**vars(arch.recipe)) if arch else _FINE_TUNING
    optimiser = options["optimiser"] or recipe.optimiser
    if optimiser in _ADAPTIVE:
        # A rate that was stated for SGD would be far too high.
        stated = arch is not None and recipe.optimiser in _ADAPTIVE
        recipe = replace(recipe, lr=recipe.lr if stated else 1e-3, weight_decay=0.05)
    if optimiser == "lamb":
        # Robust features lie far from pretrained ones, which plain fine-tuning should preserve.
        recipe = replace(recipe, relative_lr=0.125 if arch or options["adv"] else 0.04)
    if optimiser == "lamb" and not arch:
        # Few photos leave a validation set on which an early, worse epoch can lead by chance.
        recipe = replace(recipe, standard_errors=3.0, calibration_images=128)
        recipe = replace(recipe, radius_warmup=0.5 if options["adv"] else 0.0)
    return replace(recipe, activation="silu") if arch and options["adv"] else recipe


def _paper_recipe(arch: Arch | None, options: TrainOptions) -> Recipe:
    if arch and options["wca"]:
        recipe = WCA_PAPER_RECIPE
    elif arch and (schedule := arch.paper_recipe):
        recipe = Recipe(**vars(schedule), clean_share=_OMP_CLEAN_EPOCHS / schedule.epochs)
    else:
        raise InputError(f"the papers have no recipe for {options['arch']}: drop --recipe")
    # Blocks that the authors never trained may be wider, and diverge at their rate.
    untried = not arch.in_omp_paper or options["omp_at"] is not None
    return replace(recipe, caps_penalties=untried, **_PUBLISHED)


_ADVERSARIES = {"pgd": (Adversary, 7), "trades": (Trades, 10), "iaat": (Iaat, 10)}
"""Each with its authors' number of steps."""


def _is_nfgsm(name: str | None, options: TrainOptions) -> bool:
    return name == "nfgsm" or (name == "auto" and options["adv_steps"] in (None, 1))


def _adversary(name: str | None, options: TrainOptions) -> Adversary | None:
    if name is None:
        return None
    paper = options["recipe"] == "paper"
    norm, threat = options["norm"], find_threat(options["norm"])
    if paper and not threat.bounds_each_pixel:
        raise InputError("the papers train in Linf only: drop --recipe, or the norm")
    eps = (
        (0.013 if paper else threat.usual_radius)
        if options["eps"] is None
        else float(options["eps"])
    )
    common = given({"as_published": paper, "norm": norm, "beta": options["beta"]})
    if _is_nfgsm(name, options):
        # No projection: noise and step together cannot pass this reach (de Jorge et al., 2022).
        noise = 2 if options["adv_noise"] is None else options["adv_noise"]
        return Adversary(eps, 1, eps, noise=noise, reach=noise + 1, **common)
    kind, usual = _ADVERSARIES["pgd" if name == "auto" else name]
    steps = options["adv_steps"] or usual
    step_size = 0.01 if paper else usual_step(eps, steps)
    return kind(eps, steps, step_size, **common)
