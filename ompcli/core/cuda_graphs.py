"""CUDA graphs. A small network's step is hundreds of kernels, each quicker than its launch."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Setting = TypeVar("Setting", bound=Hashable)
_WARM_UP = 3
_MOST_GRAPHS = 16


class CudaGraphs(Generic[Setting]):
    """Calls `function(setting, *tensors)`, and replays its kernels when the call comes again.

    The function may depend on nothing but the setting and tensors, and must not wait for the GPU.
    If it cannot be captured, `reset` clears what the attempt left, and plain calls take over.
    """

    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, reset: Callable[[], object]
    ) -> None:
        self._function, self._reset, self._capturable = function, reset, True
        self._stream = torch.cuda.Stream(device)
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, setting: Setting, *tensors: Tensor) -> Tensor:
        key = (setting, *(tensor.shape for tensor in tensors))
        if key not in self._graphs:
            self._calls[key] += 1
            is_due = self._calls[key] > _WARM_UP and len(self._graphs) < _MOST_GRAPHS
            if not (is_due and self._capturable and self._capture(key, setting, tensors)):
                return self._directly(setting, *tensors)
        graph, inputs, output = self._graphs[key]
        for held, tensor in zip(inputs, tensors, strict=True):
            held.copy_(tensor)
        graph.replay()
        return output.clone()

    def _capture(self, key: Hashable, setting: Setting, tensors: tuple[Tensor, ...]) -> bool:
        """Record the call's kernels, without running them. Return whether that worked."""
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
        main = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                output = self._function(setting, *inputs)
        except RuntimeError:  # It waits for the GPU, copies from the CPU, or ran out of memory.
            torch.cuda.set_stream(main)
            self._capturable = False
            self._reset()
            return False
        self._graphs[key] = graph, inputs, output
        return True

    def _directly(self, setting: Setting, *tensors: Tensor) -> Tensor:
        # On the stream that will be captured, so that libraries set up their state for it.
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            output = self._function(setting, *tensors)
        main.wait_stream(self._stream)
        return output.clone()
