"""The optimiser steps of one epoch."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ompcli.archs.layers import BACKBONE, layers_of
from ompcli.archs.network import Network
from ompcli.core import distributed
from ompcli.core.cuda_graphs import CudaGraphs
from ompcli.core.devices import has_bfloat16, timed_kernels
from ompcli.data.augment import augment
from ompcli.data.split import Split, as_images
from ompcli.defences.base import CLEAN, Batch, Defence, Perturb
from ompcli.training.adversary import Adversary
from ompcli.training.averaging import WeightAverage
from ompcli.training.awp import Awp
from ompcli.training.compiled import Compiled
from ompcli.training.optimisers import Optimisers
from ompcli.training.parallel import Parallel
from ompcli.training.recipes import Recipe

_FEWEST_PER_PATH = 12
"""The fewest images that a path's BatchNorm is given."""
_RESIDENT = 2**30
"""The bytes of images that are kept on the device. More are read batch by batch."""
_WORTH_COMPILING = 180
"""The seconds of steps that a run must have left. Compiling takes up to a minute."""


class Setting(NamedTuple):
    """A step's arguments that are not tensors. A CUDA graph is captured for each value."""

    adversary: Adversary | None
    paths: tuple[int, ...]


class Trainer:
    """Trains a network, in place."""

    def __init__(
        self,
        net: Network,
        defence: Defence,
        recipe: Recipe,
        split: Split,
        device: torch.device,
        extra: Split | None = None,
    ) -> None:
        self.net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if recipe.freeze:
            net.freeze_features()
        self.defence, self.recipe, self.device = defence, recipe, device
        self.split, self._extra = _placed(split, device), extra and _placed(extra, device)
        self.bfloat16 = not recipe.as_published and has_bfloat16(device)
        if recipe.precision:
            self.bfloat16 = recipe.precision == "bfloat16"
        steps = recipe.epochs * max(1, len(split) // recipe.batch_size)
        self.average = WeightAverage(net, recipe.weight_average)
        self.optimisers = Optimisers(net, defence, recipe, steps, self.bfloat16)
        self._extra_from = int(split.index.max()) + 1
        """The place in `memory` at which the extra images begin."""
        self.memory = torch.zeros(self._extra_from + (len(extra) if extra else 0), device=device)
        self._splits_batch = net.has_tail and not recipe.all_paths
        self._parallel = Parallel(net, self.memory)
        adversary = recipe.adversary
        # A library's or a user's code may copy from the CPU or draw in Python, and never say so.
        self.capturable = (
            defence.replayable
            and not hasattr(net.layers, BACKBONE)
            and not (adversary and adversary.draws_on_host(net, self._splits_batch))
        )
        """Whether a step is tensor code alone, which a GPU can replay as a CUDA graph."""
        self._run: Callable[..., Tensor] = self._step
        if self.capturable and device.type == "cuda" and distributed.count() == 1:
            self._run = CudaGraphs(self._step, reset=lambda: net.train().zero_grad())
        self._compiled: Compiled | None = None
        self._may_compile = isinstance(self._run, CudaGraphs) and not net.has_tail
        self._seconds: list[float] = []
        """Each epoch's so far."""

    def epoch(self, epoch: int, report: Callable[[float], None]) -> float:
        """Run the epoch of this number, from 0, reporting the share done. Return its mean loss."""
        recipe, order, losses = self.recipe, self._shuffled(), []
        shares = [(step + 0.5) / len(order) for step in range(len(order))]
        schedule = torch.tensor(
            [
                [
                    recipe.rate(epoch, share) / recipe.lr,
                    (epoch + share) / recipe.epochs,
                    recipe.radius_share(epoch),
                    epoch * len(order) + step,
                ]
                for step, share in enumerate(shares, 1)
            ],
            device=self.device,
        )
        self.net.train()
        started = time.perf_counter()
        with timed_kernels(), self._parallel.epoch():
            for step, rows in enumerate(order):
                rows = self._parallel.share(rows)
                paths = self._paths(len(rows), epoch * len(order) + step)
                setting = Setting(recipe.adversary_in(epoch), paths)
                tensors = self._read(rows)
                if self._may_compile and self._seconds_left(epoch) > _WORTH_COMPILING:
                    self._compile(setting, tensors)
                losses.append(self._run(setting, schedule[step], *tensors))
                report((step + 1) / len(order))
        loss = sum(distributed.gather(torch.stack(losses).mean().item())) / distributed.count()
        self._seconds.append(time.perf_counter() - started)
        return loss

    @torch.no_grad()
    def recalibrate(self, paths: Sequence[int], images: int, epoch: int) -> None:
        """Estimate these paths' BatchNorm statistics afresh, on the inputs that `epoch` trains on.

        The running averages lag behind the weights, and a split batch pools the paths.
        """
        norms = {norm: norm.momentum for norm in layers_of(self.net, nn.BatchNorm2d)}
        if not norms:
            return
        self.net.train()
        adversary, inputs = self.recipe.adversary_in(epoch), []
        for rows in self._shuffled()[: math.ceil(images / self.recipe.batch_size)]:
            batch = self._batch(paths, *self._read(rows))
            batch = replace(batch, radius_share=self.recipe.radius_share(epoch))
            inputs += adversary.seen(self.net, batch) if adversary else [batch.images]
        for count, pixels in enumerate(inputs, 1):
            for norm in norms:
                norm.momentum = 1 / count  # Makes the running average a plain mean.
            batch.logits(self.net, pixels)
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def strengthen(self, steps: int) -> None:
        """Let every adversary take at least so many steps."""
        adversary, finish = self.recipe.adversary, self.recipe.finish
        self.recipe = replace(
            self.recipe,
            adversary=adversary and adversary.with_at_least(steps),
            finish=finish and finish.with_at_least(steps),
        )

    def go_back_to(self, weights: dict[str, Tensor]) -> None:
        self.net.load_state_dict(weights)
        self.average.restart()
        self.optimisers.forget()

    def state(self) -> dict[str, Any]:
        own = {"net": self.net.state_dict(), "memory": self.memory, "average": self.average.weights}
        return own | self.optimisers.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state["net"])
        self.memory.copy_(state.get("memory", self.memory))  # Format 1 has none.
        self.average.restore(state.get("average", []))
        self.optimisers.restore(state)

    def _seconds_left(self, epoch: int) -> float:
        """Judge by the quicker of two epochs, since the first of a kind also warms up."""
        return min([0.0, 0.0, *self._seconds][-2:]) * (self.recipe.epochs - epoch)

    def _compile(self, setting: Setting, tensors: Sequence[Tensor]) -> None:
        """Go on with the compiled network, if a step's passes run on it. No weight changes."""
        assert isinstance(self._run, CudaGraphs)
        self._may_compile, compiled = False, Compiled(self.net, len(tensors[0]))
        batch = replace(self._batch(setting.paths, *tensors), forward=compiled)
        # There may be no Triton or C compiler, or a plug-in's code cannot be traced.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            for loss in self._losses(batch, setting.adversary):
                loss.backward()
            self._compiled = compiled
            self._run.forget()
        self.net.train().zero_grad()

    def _step(self, setting: Setting, schedule: Tensor, *tensors: Tensor) -> Tensor:
        """Take the optimiser steps of one batch, and return their mean loss."""
        recipe, (rate, done, radius_share, steps_taken) = self.recipe, schedule
        self.optimisers.set_rates(rate)
        batch = replace(
            self._batch(setting.paths, *tensors),
            split_across_paths=self._splits_batch,
            done=done,
            forward=self._compiled,
            radius_share=radius_share,
            max_curvature=1 / (rate * recipe.lr) if recipe.caps_penalties else torch.inf,
        )
        losses, adversary = [], setting.adversary
        awp = Awp(adversary, recipe.awp) if adversary and recipe.awp else None
        for loss in self._parallel.each(self._losses(batch, awp or adversary)):
            loss.backward()
            if awp:
                awp.restore()
            self.optimisers.step()
            losses.append(loss.detach())
        self.average.update(steps_taken)
        return torch.stack(losses).mean()

    def _losses(self, batch: Batch, adversary: Perturb | None) -> Iterator[Tensor]:
        if adversary and self.recipe.clean_step:
            yield from self.defence.losses(self.net, batch, CLEAN)
        yield from self.defence.losses(self.net, batch, adversary or CLEAN)

    def _paths(self, images: int, step: int) -> tuple[int, ...]:
        """Return the paths that a step trains. If a batch is too small for all, they take turns."""
        paths = self.net.paths
        count = max(1, min(paths, images // _FEWEST_PER_PATH)) if self._splits_batch else paths
        return tuple((step * count + k) % paths for k in range(count))

    def _shuffled(self) -> list[Tensor]:
        order = torch.randperm(len(self.split)).to(self.split.labels.device)
        batches = list(order.split(self.recipe.batch_size))
        # A last batch of a few images would be one very noisy step. BatchNorm needs two.
        if len(batches[-1]) < (
            2 * distributed.count() if self.recipe.as_published else len(batches[0])
        ):
            del batches[max(1, len(batches) - 1) :]
        return (
            [self._with_extra(rows, len(self._extra)) for rows in batches]
            if self._extra
            else batches
        )

    def _with_extra(self, rows: Tensor, extra: int) -> Tensor:
        """Replace a share of a batch's rows by those of extra images, which count from -1 down."""
        count = min(len(rows) - 1, max(1, round(self.recipe.extra_share * len(rows))))
        places = torch.randperm(len(rows))[:count].to(rows.device)
        return rows.index_copy(0, places, -1 - torch.randint(extra, (count,)).to(rows.device))

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pixels, the labels and the places in `memory`."""
        own, device = self.split[rows.clamp_min(0)], self.device
        if self._extra is None:
            return own.pixels.to(device), own.labels.to(device), own.index.to(device)
        extra_rows, is_own = (-1 - rows).clamp_min(0), (rows >= 0).to(device)
        extra = self._extra[extra_rows.to(self._extra.labels.device)]
        return (
            own.images().to(device).where(is_own.view(-1, 1, 1, 1), extra.images().to(device)),
            own.labels.to(device).where(is_own, extra.labels.to(device)),
            own.index.to(device).where(is_own, self._extra_from + extra_rows.to(device)),
        )

    def _batch(self, paths: Sequence[int], pixels: Tensor, labels: Tensor, index: Tensor) -> Batch:
        recipe, images = self.recipe, as_images(pixels)
        return Batch(
            augment(images, recipe.augment, round(recipe.padding * min(images.shape[2:]))),
            labels,
            index,
            paths,
            epochs=recipe.epochs,
            train_size=len(self.split),
            memory=self.memory,
            label_smoothing=recipe.label_smoothing,
            bfloat16=self.bfloat16,
        )


def _placed(split: Split, device: torch.device) -> Split:
    return split.to(device) if split.pixels.nbytes <= _RESIDENT else split
