"""Timing that holds up on a busy machine: candidates take turns, and each is judged by its median."""

import gc
import os
import platform
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch


def median_seconds(
    candidates: Mapping[str, Callable[[], object]],
    repeats: int = 9,
    *,
    warm_ups: int = 2,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Each candidate's median time. The default clock counts this process's CPU time, on all its threads."""
    names = list(candidates)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(warm_ups + repeats):
        first = turn % len(names)  # nobody always runs first
        for name in names[first:] + names[:first]:
            gc.collect()  # nobody pays for another's garbage
            start = clock()
            candidates[name]()
            times[name].append(clock() - start)
    return {name: median(seconds[warm_ups:]) for name, seconds in times.items()}


def machine() -> str:
    """The conditions to quote beside a figure."""
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {torch.__version__}, {torch.get_num_threads()} thread(s)"
    )
