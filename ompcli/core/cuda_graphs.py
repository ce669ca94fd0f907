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
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, setting: Setting, *tensors: Tensor) -> Tensor:
        key = (setting, *(tensor.shape for tensor in tensors))
        if key not in self._graphs:
            self._calls[key] += 1
            if self._calls[key] <= _WARM_UP or len(self._graphs) >= _MOST_GRAPHS:
                return self._directly(setting, *tensors)
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(graph, stream=self._stream):
                self._graphs[key] = graph, inputs, self._function(setting, *inputs)
        graph, inputs, output = self._graphs[key]
        for held, tensor in zip(inputs, tensors, strict=True):
            held.copy_(tensor)
        graph.replay()
        return output.clone()

    def _directly(self, setting: Setting, *tensors: Tensor) -> Tensor:
        # On the stream that will be captured, so that libraries set up their state for it.
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            output = self._function(setting, *tensors)
        main.wait_stream(self._stream)
        return output.clone()
