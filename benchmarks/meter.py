"""One piece of work's seconds, peak memory and share of time inside the network's passes.

Memory is read from Linux.
"""

import ctypes
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from timing import race

from ompcli.api import export, inspect
from ompcli.defences.base import Batch
from ompcli.models.attacked import AttackedModel

_PASSES = [
    (AttackedModel, "_run"),
    (Batch, "logits"),
    (export, "_logits"),
    (inspect, "_follow"),
    (torch.autograd, "grad"),
    (torch.Tensor, "backward"),
]
_QUICK = 1.5
"""Seconds. Quicker work is run three times, for the median. So is any on a GPU, which warms up."""
# A child's peak starts at its parent's size, so a small process stands between.
_LAUNCHER = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print([time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10])
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    standing: int | None = None
    """The images that an attack left."""
    peak_mb: int | None = None
    """The process's on a CPU, and torch's on a GPU."""
    in_network: float | None = None
    """None on a GPU, which runs its passes behind the program's back."""

    def scaled(self, times: float) -> "Cost":
        return self if times == 1 else Cost(self.seconds * times)


def timed(work: Callable[[], int | None]) -> Cost:
    return _median(lambda: _once(work))


def measure(work: Callable[[], int | None], device: torch.device) -> Cost:
    ctypes.CDLL(None).malloc_trim(0)  # What earlier work freed is not this work's.
    return _median(lambda: (_on_gpu if device.type == "cuda" else _on_cpu)(work))


def measure_command(*words: object) -> Cost:
    line = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "ompcli", *map(str, words)]

    def once() -> Cost:
        seconds, peak = json.loads(subprocess.check_output(line))
        return Cost(seconds, peak_mb=peak)

    return _median(once)


def _median(once: Callable[[], Cost]) -> Cost:
    first = once()
    if first.seconds > _QUICK and not torch.cuda.is_available():
        return first
    return sorted([first, once(), once()], key=lambda cost: cost.seconds)[1]


def _once(work: Callable[[], int | None]) -> Cost:
    left = []
    return Cost(race({"": lambda: left.append(work())}, 1)[""], left[0])


def _on_gpu(work: Callable[[], int | None]) -> Cost:
    torch.cuda.reset_peak_memory_stats()
    return replace(_once(work), peak_mb=torch.cuda.max_memory_allocated() >> 20)


def _on_cpu(work: Callable[[], int | None]) -> Cost:
    inside = []

    def watched(function: Callable) -> Callable:
        def call(*arguments: object, **keywords: object) -> object:
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            inside.append(time.perf_counter() - started)
            return result

        return call

    Path("/proc/self/clear_refs").write_text("5")
    with ExitStack() as patches:
        for owner, name in _PASSES:
            patches.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        cost = _once(work)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
    return replace(cost, peak_mb=peak, in_network=sum(inside) / cost.seconds or None)
