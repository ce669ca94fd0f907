"""Times several pieces of work side by side."""

import statistics
import time
from collections.abc import Callable

import torch


def race(work: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each piece's median seconds. They take turns, so that drift slows all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, piece in work.items():
            started = time.perf_counter()
            piece()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}
