"""Training on several ranks. Each takes a share of every batch, so the recipe is unchanged."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ompcli.core import distributed
from ompcli.core.draws import seed_stream
from ompcli.core.errors import InputError


class _NextLoss(nn.Module):
    """DDP expects one call per backward pass, and a loss may run the network many times."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, losses: Iterator[Tensor]) -> Tensor | None:
        return next(losses, None)


class Parallel:
    """Wraps a trainer's steps from outside. On one rank it changes nothing."""

    def __init__(self, net: nn.Module, memory: Tensor) -> None:
        self._net, self._memory = net, memory
        self._ddp = None
        if distributed.count() > 1:
            # A path may sit a step out. Statistics are shared once an epoch, below.
            # torch 2.9 has no other name for broadcast_buffers, of which later releases warn.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(
                    _NextLoss(net), find_unused_parameters=True, broadcast_buffers=False
                )

    def share(self, rows: Tensor) -> Tensor:
        if self._ddp and len(rows) < 2 * distributed.count():
            raise InputError(
                f"a batch of {len(rows)} is too small for {distributed.count()} ranks: "
                "raise --batch-size"
            )
        return rows[distributed.share(len(rows))]

    def each(self, losses: Iterator[Tensor]) -> Iterator[Tensor]:
        """Yield the losses, set up so that their gradients are averaged over the ranks."""
        if self._ddp is None:
            yield from losses
            return
        while (loss := self._ddp(losses)) is not None:
            yield loss

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Give each rank its own random stream, and leave all with the same state."""
        if self._ddp is None:
            yield
            return
        seed, before = int(torch.randint(2**62, ())), self._memory.clone()
        seed_stream(seed, distributed.rank() + 1)
        yield
        seed_stream(seed, 0)
        # Each image was with one rank.
        change = self._memory - before
        torch.distributed.all_reduce(change)
        self._memory.copy_(before + change)
        for buffer in self._net.buffers():
            torch.distributed.broadcast(buffer, 0)
