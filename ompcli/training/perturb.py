"""The images that a step trains on."""

import torch
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.attacks.ascent import Reading, ascend
from ompcli.attacks.losses import cross_entropy
from ompcli.defences.base import Batch, Perturb
from ompcli.threat import Linf
from ompcli.training.recipes import Adversary


def perturbation(adversary: Adversary | None) -> Perturb:
    """Return what a defence calls for its images. With no adversary, they are the clean ones."""

    def perturb(net: Network, batch: Batch) -> Tensor:
        if adversary is None:
            return batch.images

        def objective(points: Tensor, rows: Tensor, step: int) -> Reading:
            path = batch.paths[int(torch.randint(len(batch.paths), ()))]  # Eq. 6
            return Reading(cross_entropy(batch.logits(net, points, [path]), batch.labels))

        clean = batch.images
        noise = torch.empty_like(clean).uniform_(-adversary.noise, adversary.noise)
        steps = [adversary.step_size] * adversary.steps
        net.train(not adversary.evaluation_mode)
        ascent = ascend(
            objective, clean, (clean + noise).clamp_(0, 1), Linf(adversary.reach), steps
        )
        net.train()
        return ascent.images

    return perturb
