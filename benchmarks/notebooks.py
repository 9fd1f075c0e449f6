"""The time and memory of Run All: `python -m benchmarks.notebooks [01 ...]`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from helpers.course.build import SOURCES, execute, read_lesson


def run_all(source: Path) -> tuple[float, int]:
    """Wall seconds, the kernel's start included, and the most resident bytes of it and its ranks together."""
    start, peak = time.perf_counter(), 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(execute, read_lesson(source))
        while not running.done():
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in psutil.Process().children(recursive=True)))
            time.sleep(0.1)
        running.result()
    return time.perf_counter() - start, peak


def main(wanted: tuple[str, ...] = ()) -> None:
    for source in SOURCES:
        if source.name.startswith(wanted or ""):
            seconds, peak = run_all(source)
            print(f"{source.stem}: {seconds:.0f} s, {peak / 1e9:.2f} GB (targets 120 s, 3 GB)")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
