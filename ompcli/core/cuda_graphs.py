"""CUDA graphs. A small network's step is hundreds of kernels, each quicker than its launch."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Setting = TypeVar("Setting", bound=Hashable)
Value = TypeVar("Value")
_WARM_UP = 3
_MOST_GRAPHS = 16


def rehearse(work: Callable[[], Value]) -> tuple[Value, bool]:
    """Run the work where it would be captured, so that libraries set up their state there.

    Also return whether it waited for the GPU, as `.item()` and a copy from the CPU do.
    """
    before = torch.cuda.get_sync_debug_mode()
    with _on_own_stream(), warnings.catch_warnings(record=True, action="always") as heard:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            value = work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return value, any("called a synchronizing" in str(each.message) for each in heard)


def capture(work: Callable[[], Value], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Value]:
    """Record the work's kernels without running them. A RuntimeError says that it cannot be."""
    try:
        return _capture(work, pool)
    except RuntimeError:
        # A spoilt capture leaves torch's random stream unusable, until one succeeds.
        _capture(partial(torch.zeros, 1, device="cuda"), None)
        raise


def _capture(work: Callable[[], Value], pool: Any) -> tuple[torch.cuda.CUDAGraph, Value]:
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with _on_own_stream():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        gc.disable()  # Freeing another graph would spoil this one.
        try:
            return graph, work()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()


class CudaGraphs(Generic[Setting]):
    """Calls `function(setting, *tensors)`, and replays its kernels when the call comes again.

    The function may depend on nothing but the setting and tensors, and must not wait for the GPU.
    If it cannot be captured, `reset` clears what the attempt left, and plain calls take over.
    """

    def __init__(self, function: Callable[..., Tensor], reset: Callable[[], object]) -> None:
        self._function, self._reset, self._capturable = function, reset, True
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, setting: Setting, *tensors: Tensor) -> Tensor:
        key = (setting, *(tensor.shape for tensor in tensors))
        if key not in self._graphs:
            self._calls[key] += 1
            is_due = self._calls[key] > _WARM_UP and len(self._graphs) < _MOST_GRAPHS
            if not (is_due and self._capturable and self._capture(key, setting, tensors)):
                output, waited = rehearse(partial(self._function, setting, *tensors))
                # A first call may wait while it sets things up.
                self._capturable &= not (waited and self._calls[key] == _WARM_UP)
                return output.clone()
        graph, inputs, output = self._graphs[key]
        for held, tensor in zip(inputs, tensors, strict=True):
            held.copy_(tensor)
        graph.replay()
        return output.clone()

    def forget(self) -> None:
        """Drop the graphs, because the function has changed."""
        self._graphs.clear()
        self._calls.clear()

    def _capture(self, key: Hashable, setting: Setting, tensors: tuple[Tensor, ...]) -> bool:
        inputs = [tensor.clone() for tensor in tensors]
        torch.cuda.empty_cache()  # A graph has memory of its own.
        try:
            graph, output = capture(partial(self._function, setting, *inputs))
        except RuntimeError:  # It calls what no graph can hold, or ran out of memory.
            self._capturable = False
            self._reset()
            return False
        self._graphs[key] = graph, inputs, output
        return True


@contextmanager
def _on_own_stream() -> Iterator[None]:
    main, own = torch.cuda.current_stream(), _stream(torch.cuda.current_device())
    own.wait_stream(main)
    try:
        with torch.cuda.stream(own):
            yield
    finally:
        main.wait_stream(own)


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
