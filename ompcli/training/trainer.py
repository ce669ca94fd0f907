"""The optimiser steps of one epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ompcli.archs.network import Network
from ompcli.data.augment import crop_and_flip
from ompcli.data.split import Split
from ompcli.defences.base import Batch, Defence
from ompcli.devices import has_bfloat16
from ompcli.training.perturb import perturbation
from ompcli.training.recipes import Recipe

_HAND = 12
"""The fewest images that a path's BatchNorm is given."""


def seed_stage(seed: int, stage: int) -> None:
    """Start the random stream of one stage, so that a resumed run needs no stored stream."""
    torch.manual_seed(int(np.random.SeedSequence([stage, seed]).generate_state(1)[0]))


class Trainer:
    """Trains a network, in place, on a split that lies on the device to train on."""

    def __init__(self, net: Network, defence: Defence, recipe: Recipe, split: Split) -> None:
        self.device = split.pixels.device
        self.net = net.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.defence, self.recipe, self.split = defence, recipe, split
        self.bfloat16 = not recipe.as_published and has_bfloat16(self.device)
        self.optimiser = recipe.optimiser_for(net.parameters())
        # Zero, not None: a path that sits a step out must still move by its momentum.
        for parameter in net.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def epoch(self, epoch: int, report: Callable[[float], None]) -> float:
        """Run the epoch of this number, from 0, reporting the share done. Return its mean loss."""
        recipe = self.recipe
        adversary = recipe.adversary_in(epoch)
        adversaries = [None, adversary] if adversary and recipe.clean_step else [adversary]
        order = self._shuffled()
        losses = []
        self.net.train()
        for step, rows in enumerate(order):
            share = (step + 0.5) / len(order)
            rate = recipe.rate(epoch, share)
            for group in self.optimiser.param_groups:
                group["lr"] = rate
            batch = self._batch(rows, range(self.net.paths))
            batch = replace(batch, done=(epoch + share) / recipe.epochs)
            if self.net.has_tail and not recipe.all_paths:
                batch = _deal(batch, epoch * len(order) + step)
            if recipe.caps_penalties:
                batch = replace(batch, max_curvature=1 / rate)
            for each in adversaries:
                for loss in self.defence.losses(self.net, batch, perturbation(each)):
                    self.optimiser.zero_grad(set_to_none=False)
                    loss.backward()
                    self.optimiser.step()
                    losses.append(loss.detach())
            report((step + 1) / len(order))
        return torch.stack(losses).mean().item()

    @torch.no_grad()
    def recalibrate(self, paths: Sequence[int], images: int) -> None:
        """Estimate these paths' BatchNorm statistics afresh, on images such as training sees.

        The running averages lag behind the weights, and a dealt batch pools the paths.
        """
        self.net.train()
        perturb = perturbation(self.recipe.adversary)
        order = self._shuffled()[: math.ceil(images / self.recipe.batch_size)]
        batches = [self._batch(rows, paths) for rows in order]
        inputs = [perturb(self.net, batch) for batch in batches]
        norms = {m: m.momentum for m in self.net.modules() if isinstance(m, nn.BatchNorm2d)}
        for count, (batch, pixels) in enumerate(zip(batches, inputs, strict=True), 1):
            for norm in norms:
                norm.momentum = 1 / count  # Makes the running average a plain mean.
            batch.logits(self.net, pixels)
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def _shuffled(self) -> list[Tensor]:
        order = torch.randperm(len(self.split), device=self.device)
        batches = list(order.split(self.recipe.batch_size))
        if not self.recipe.as_published:
            # A last batch of a few images would be one very noisy step.
            del batches[max(1, len(order) // self.recipe.batch_size) :]
        return batches

    def _batch(self, rows: Tensor, paths: Sequence[int]) -> Batch:
        recipe, part = self.recipe, self.split[rows]
        images = part.images()
        if recipe.augment != "none":
            padding = round(recipe.padding * min(images.shape[2:]))
            images = crop_and_flip(images, padding, flip=recipe.augment == "crop-flip")
        return Batch(
            images,
            part.labels,
            part.index,
            paths,
            label_smoothing=recipe.label_smoothing,
            bfloat16=self.bfloat16,
        )


def _deal(batch: Batch, step: int) -> Batch:
    """Deal the batch among as many paths as it has hands for. Any others wait their turn."""
    paths = len(batch.paths)
    hands = max(1, min(paths, len(batch.labels) // _HAND))
    return replace(batch, dealt=True, paths=[(step * hands + k) % paths for k in range(hands)])
