"""What a defence may change, and what it gets when it changes nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from ompcli.archs.layers import Layers
from ompcli.archs.network import Network
from ompcli.core.devices import mixed_precision
from ompcli.core.specs import Spec
from ompcli.core.winograd import faster_convolutions


@dataclass(frozen=True)
class Batch:
    """Training images, and the recipe's settings for this step."""

    images: Tensor
    labels: Tensor
    """The labels that an adversary attacks."""
    index: Tensor
    """Each image's place in its split."""
    paths: Sequence[int]
    """The paths that this step trains."""
    split_across_paths: bool = False
    """Whether each image takes one of those paths, and not all."""
    done: Tensor | float = 1.0
    """The fraction of the run's steps that have been taken."""
    radius_share: Tensor | float = 1.0
    """The share of the adversary's radius that is in force, while the radius grows."""
    epochs: int = 1
    train_size: int = 1
    """The number of images that the run trains on."""
    memory: Tensor | None = None
    """A value for each `index`, at first 0, to keep between epochs. It is in the checkpoint."""
    label_smoothing: float = 0.0
    bfloat16: bool = False
    max_curvature: Tensor | float = torch.inf
    """A penalty that curves more sharply than this would make the optimiser overshoot."""
    true_labels: Tensor | None = None
    """The labels that the loss takes, if an adversary is given others."""
    forward: Callable[[Tensor, Sequence[int]], Tensor] | None = None
    """A compiled form of the network's forward pass."""

    def logits(self, net: Network, images: Tensor, paths: Sequence[int] | None = None) -> Tensor:
        """Return [paths, batch, classes], for `paths` or else for all of the step's paths.

        A batch that is split across paths ignores `paths`, and gives [1, batch, classes].
        """
        device = images.device
        with mixed_precision(device, self.bfloat16), faster_convolutions(device, self.bfloat16):
            if self.split_across_paths:
                return net.split_across_paths(images, self.paths)
            return (self.forward or net)(images, self.paths if paths is None else paths)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean over paths and images (the OMP paper's A.1)."""
        labels = (self.labels if self.true_labels is None else self.true_labels).repeat(len(logits))
        smoothing = self.label_smoothing
        return functional.cross_entropy(logits.flatten(0, 1), labels, label_smoothing=smoothing)


class Perturb:
    """What a step trains on. This class takes the clean images; an adversary makes its own."""

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        """Return the images."""
        return batch.images

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """Return the loss on them, before any defence's penalty."""
        return batch.cross_entropy(batch.logits(net, self(net, batch)))


CLEAN = Perturb()
AttackedLabels = Literal["predicted", "true"]


def half_adversarial_loss(
    net: Network, batch: Batch, perturb: Perturb, attacked: AttackedLabels
) -> Tensor:
    """Return the mean of the clean and the adversarial loss, both on the true labels.

    An adversary that attacks the predicted labels cannot leak the true ones (Kurakin et al., 2017).
    """
    if attacked == "true":
        return (perturb.loss(net, batch) + CLEAN.loss(net, batch)) / 2
    logits = batch.logits(net, batch.images)
    predicted = replace(batch, labels=logits.mean(0).argmax(-1), true_labels=batch.labels)
    return (perturb.loss(net, predicted) + batch.cross_entropy(logits)) / 2


class Defence(Spec):
    """Its fields are the options that config.json stores. The base class changes nothing."""

    adversary: ClassVar[str | None] = None
    """The value of --adv that it trains with, if the user gives none."""
    replayable: ClassVar[bool] = False
    """Whether a GPU may record a step once and replay it.

    That needs a step made of tensor operations alone: no `.item()`, no branch on a tensor's value,
    and no Python number that changes from step to step.
    """

    @property
    def protocol(self) -> str | None:
        """The attack that `--protocol paper` means for it, if its paper has its own."""
        return None

    @property
    def label(self) -> str:
        """A few words for a table."""
        return type(self).__name__

    @property
    def in_force_from(self) -> float:
        """The fraction of a run that phases the defence in. No weights from it are kept."""
        return 0.0

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        """Return the architecture, for images of this shape, with this defence built in."""
        return layers

    def own_parameters(self, net: Network) -> list[Parameter]:
        """Return the parameters that are trained apart from the weights, with no decay."""
        return []

    @property
    def own_optimiser(self) -> Literal["adam", "sgd"]:
        """What trains them: Adam at a peak rate of 0.01, or Nesterov SGD at 0.1."""
        return "adam"

    def penalty(self, net: Network, batch: Batch) -> Tensor | float:
        """Return the term that is added to the cross-entropy."""
        return 0.0

    def losses(self, net: Network, batch: Batch, perturb: Perturb) -> Iterator[Tensor]:
        """Yield a loss for each optimiser step that this batch gets."""
        yield perturb.loss(net, batch) + self.penalty(net, batch)

    def measure(self, net: Network) -> dict[str, float]:
        """Return the defence's own metrics, such as the size of its noise."""
        return {}


class Plain(Defence):
    replayable = True

    @property
    def label(self) -> str:
        return "plain"


class Combined(Defence):
    """OMP and WCA on one network."""

    replayable = True
    parts: tuple[Defence, ...]

    @property
    def protocol(self) -> str | None:
        return next((part.protocol for part in self.parts if part.protocol), None)

    @property
    def label(self) -> str:
        return " + ".join(part.label for part in self.parts)

    @property
    def in_force_from(self) -> float:
        return max(part.in_force_from for part in self.parts)

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        for part in self.parts:
            layers = part.modify(layers, shape)
        return layers

    def penalty(self, net: Network, batch: Batch) -> Tensor | float:
        return sum(part.penalty(net, batch) for part in self.parts)

    def measure(self, net: Network) -> dict[str, float]:
        return {name: value for part in self.parts for name, value in part.measure(net).items()}
