"""Instance-adaptive adversarial training (Balaji, Goldstein and Hoffman, 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.defences.base import Batch
from ompcli.training.adversary import Adversary


@dataclass(frozen=True)
class Iaat(Adversary):
    """Each image has its own radius, in the batch's memory. It grows while the image holds."""

    gamma: float = 1.9 / 8
    """The change that is tried, as a share of `eps`."""
    smoothing: float = 0.1
    """How far a radius moves towards the one that was chosen: the paper's beta."""
    warm_up: float = 10 / 110
    """The share of the run in which every image has `eps`."""

    def __call__(self, net: Network, batch: Batch) -> Tensor:
        assert batch.memory is not None
        return self._within(net, batch, batch.memory[batch.index])

    def prepared(self, net: Network, batch: Batch) -> list[Tensor]:
        assert batch.memory is not None
        before = batch.memory[batch.index]
        tried = [self._within(net, batch, before + more * self.gamma * self.eps) for more in (1, 0)]
        with torch.no_grad():
            holds = [
                batch.logits(net, images).mean(0).argmax(-1) == batch.labels
                for images in (batch.images, *tried)
            ]
        batch.memory[batch.index] = self.next_radius(before, *holds, done=batch.done)
        return self.seen(net, batch)

    def next_radius(
        self, before: Tensor, clean: Tensor, wider: Tensor, same: Tensor, *, done: Tensor | float
    ) -> Tensor:
        """Return the radii, from where each image held: clean, in a wider ball, in its own."""
        change = torch.where(wider, 1, torch.where(same, 0, -1)) * self.gamma * self.eps
        chosen = (before + change).clamp_min(0) * clean
        # The first epoch, however short the run, gives each image a radius to start from.
        warming = torch.as_tensor(done < self.warm_up) | (before == 0)
        return torch.where(warming, self.eps * clean, before.lerp(chosen, self.smoothing))

    def _within(self, net: Network, batch: Batch, radii: Tensor) -> Tensor:
        radii = batch.radius_share * radii.view(-1, 1, 1, 1)
        return self.attack(net, batch, radii, (2 * radii / self.steps).clamp_min(self.step_size))
