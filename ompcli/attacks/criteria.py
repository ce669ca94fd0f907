"""When an image has fallen: at any wrong class, or only at one target class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.attacks.losses import cross_entropy, soft_margin
from ompcli.core.specs import Loss
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import is_right, margin


@dataclass(frozen=True)
class Criterion:
    """Misclassification. Logits are [members, batch, classes], and results are per image."""

    def loss(self, name: Loss, logits: Tensor, labels: Tensor, sharpness: Tensor) -> Tensor:
        if name == "ce":
            return cross_entropy(logits, labels)
        return soft_margin(logits, labels, sharpness)

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [members, batch]: what an attack must still gain. Below 0, it has succeeded."""
        return -margin(logits, labels)

    def stands(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [members, batch]."""
        return is_right(logits, labels)

    def score(self, model: AttackedModel, logits: Tensor, labels: Tensor) -> Tensor:
        """Return what ranks an image's candidates: the higher, the better for the attacker."""
        return model.score(logits, labels)

    def is_met(self, model: AttackedModel, logits: Tensor, labels: Tensor) -> Tensor:
        """Return whether an attacker has nothing left to gain."""
        return model.never_gives(logits, labels)

    def exempt(self, model: AttackedModel, clean_logits: Tensor, labels: Tensor) -> Tensor:
        """Return the images that are not attacked."""
        return model.never_gives(clean_logits, labels)

    def classes(self, labels: Tensor) -> Tensor:
        """Return the class whose chance under attack decides each image's result."""
        return labels

    def robust(self, labels: Tensor, clean: Tensor, given: Tensor) -> Tensor:
        """Return each image's result, from its chances of a right answer and of that class."""
        return given


@dataclass(frozen=True)
class Targeted(Criterion):
    """Being given the target class. Each method is misclassification's, turned round."""

    target: int

    def loss(self, name: Loss, logits: Tensor, labels: Tensor, sharpness: Tensor) -> Tensor:
        if name == "ce":
            return -cross_entropy(logits, self.classes(labels))
        return soft_margin(logits, self.classes(labels), sharpness, sign=-1)

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        return margin(logits, self.classes(labels))

    def stands(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ~is_right(logits, self.classes(labels))

    def score(self, model: AttackedModel, logits: Tensor, labels: Tensor) -> Tensor:
        return -model.score(logits, self.classes(labels))

    def is_met(self, model: AttackedModel, logits: Tensor, labels: Tensor) -> Tensor:
        return model.always_gives(logits, self.classes(labels))

    def exempt(self, model: AttackedModel, clean_logits: Tensor, labels: Tensor) -> Tensor:
        return super().exempt(model, clean_logits, labels) | (labels == self.target)

    def classes(self, labels: Tensor) -> Tensor:
        return torch.full_like(labels, self.target)

    def robust(self, labels: Tensor, clean: Tensor, given: Tensor) -> Tensor:
        """An image counts if it was right, and the attack did not get it the target class."""
        return torch.where(labels.cpu() == self.target, clean, clean.minimum(1 - given))


def criterion_for(target: int | None) -> Criterion:
    return Criterion() if target is None else Targeted(target)
