"""A network's forward and backward pass as two CUDA graphs, for an attack's small batches."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ompcli.core.cuda_graphs import capture, rehearse

_PLAIN_CALLS = 3
"""Recording costs about as much as so many calls, so it is left until they have come."""
_TOLERANCE = 0.05
"""A replay's relative error. Some kernels sum in an order that varies, and in bfloat16."""


class Replay:
    """Runs `network(images, bfloat16)`, and replays the calls that keep coming.

    A network that waits for the GPU, or whose replay differs from a plain call, is only called.
    """

    def __init__(self, network: Callable[[Tensor, bool], Tensor]) -> None:
        self._network, self._works = network, True
        self._calls: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, _Recording] = {}

    def __call__(self, images: Tensor, bfloat16: bool) -> Tensor:
        backends: Any = torch.backends
        backward = images.requires_grad and torch.is_grad_enabled()
        key = (images.shape, bfloat16, backward, backends.cudnn.conv.fp32_precision)
        self._calls[key] += 1
        if self._works and self._calls[key] == _PLAIN_CALLS + 1:
            self._record(key, images.detach(), bfloat16, backward)
        if key not in self.recordings:
            return self._network(images, bfloat16)
        recording = self.recordings[key]
        return _Replayed.apply(images, recording) if backward else recording.forward(images)

    def _record(self, key: Hashable, images: Tensor, bfloat16: bool, backward: bool) -> None:
        def network(points: Tensor) -> Tensor:
            return self._network(points, bfloat16)

        try:
            wanted, waited = rehearse(partial(_both_passes, network, images, backward))
            if not waited:
                recording = _Recording(network, images, backward)
                replayed = partial(_replayed, recording) if backward else recording.forward
                if all(map(_is_near, wanted, _both_passes(replayed, images, backward))):
                    self.recordings[key] = recording
                    return
        except RuntimeError:  # It has no gradient, calls what no graph can hold, or lacks memory.
            self.recordings.clear()
        self._works = False


class _Memory:
    """Where the activations of all of a thread's recordings lie, one after the other."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # Gives back the last one.
        self.graph, _ = capture(partial(torch.zeros, 1, device=device))
        self.turn = 0
        """Counts the forward passes. Each overwrites the activations of the last."""


_MEMORIES: WeakValueDictionary[Hashable, _Memory] = WeakValueDictionary()


class _Recording:
    def __init__(self, network: Callable[[Tensor], Tensor], like: Tensor, backward: bool) -> None:
        owner = (threading.get_ident(), like.device)
        self.memory = _MEMORIES[owner] = _MEMORIES.get(owner) or _Memory(like.device)
        self._images = points = torch.zeros_like(like, requires_grad=backward)
        self._forward, logits = capture(partial(network, points), self.memory.graph.pool())
        self._logits, self._weights = logits.detach(), torch.zeros_like(logits)
        if backward:
            # Retained, so that the activations last for any number of backward passes.
            work = partial(torch.autograd.grad, logits, points, self._weights, retain_graph=True)
            self._backward, (self._gradient,) = capture(work, self._forward.pool())

    def forward(self, images: Tensor) -> Tensor:
        self.memory.turn += 1
        self._images.detach().copy_(images.detach())
        self._forward.replay()
        return self._logits.clone()

    def backward(self, weights: Tensor) -> Tensor:
        self._weights.copy_(weights)
        self._backward.replay()
        return self._gradient.clone()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, recording: _Recording) -> Tensor:
        logits = recording.forward(images)
        context.recording, context.turn = recording, recording.memory.turn
        context.save_for_backward(images)
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None]:
        if context.turn != context.recording.memory.turn:
            context.recording.forward(*context.saved_tensors)
        return context.recording.backward(weights), None


def _replayed(recording: _Recording, images: Tensor) -> Tensor:
    return _Replayed.apply(images, recording)


def _both_passes(
    network: Callable[[Tensor], Tensor], images: Tensor, backward: bool
) -> list[Tensor]:
    """Return the logits, and with `backward` the gradient of the largest."""
    logits = network(points := images.clone().requires_grad_(backward))
    if not backward:
        return [logits]
    return [logits.detach(), *torch.autograd.grad(logits.amax(-1).sum(), points)]


def _is_near(wanted: Tensor, found: Tensor) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
