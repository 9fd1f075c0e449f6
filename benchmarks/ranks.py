"""How long ranks take to start: `python -m benchmarks.ranks`."""

import time

from autograd_clinic.training.ranks import launch
from helpers import run_ranks


def seconds() -> float:
    start = time.perf_counter()
    run_ranks(lambda rank, world_size: rank)
    return time.perf_counter() - start


def main() -> None:
    print(f"first call {seconds():.1f} s (target 8 s), second {seconds():.2f} s")
    launch.CAN_FORK = False
    print(f"spawned, as on macOS and Windows: {seconds():.1f} s a call")


if __name__ == "__main__":
    main()
