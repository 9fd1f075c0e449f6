"""Timing a step."""

import time
from collections.abc import Callable

import torch


def milliseconds(step: Callable[[], object], repeats: int = 5) -> float:
    """The shortest of several runs, since other programs can only slow one down. It waits for the GPU."""

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    times = []
    for _ in range(repeats):
        start = now()
        step()
        times.append(now() - start)
    return min(times)
