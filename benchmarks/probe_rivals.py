"""The probe beside the allocator's own events, beside `MemTracker`, and on a run ten times as long."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch.autograd.profiler import profile
from torch.distributed._tools.mem_tracker import MemTracker

from autograd_clinic._text import size_text
from helpers import track_memory

from .probe import CASES, transformer
from .timing import median_seconds


def allocator_peak(step: Callable[[], object]) -> int:
    with profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def beside_others(name: str, model: torch.nn.Module, inputs: torch.Tensor) -> None:
    def step() -> None:
        model(inputs).sum().backward()
        model.zero_grad()

    def probed() -> int:
        with track_memory(model) as trace:
            step()
        return trace.peak

    def tracked() -> int:
        tracker = MemTracker()
        with tracker:
            step()
        total = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
        return total - sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers(), inputs])

    seconds = median_seconds({"step": step, "probe": probed, "MemTracker": tracked}, repeats=5, warm_ups=1)
    truth = allocator_peak(step)
    print(
        f"{name}: allocator {truth:,} bytes. Probe: off by {probed() - truth} bytes, "
        f"{seconds['probe'] / seconds['step']:.2f} times the step. MemTracker: off by "
        f"{tracked() / truth - 1:+.1%}, {seconds['MemTracker'] / seconds['step']:.2f} times."
    )


def on_a_longer_run() -> None:
    model, inputs = transformer(2)

    def run(steps: int) -> None:
        for _ in range(steps):
            model(inputs).sum().backward()
            model.zero_grad()

    def probed(steps: int) -> int:
        with track_memory(model) as trace:
            run(steps)
        return trace.total_peak

    runs = {"short": partial(probed, 10), "long": partial(probed, 100)}
    seconds = median_seconds(
        runs | {"bare short": partial(run, 10), "bare long": partial(run, 100)}, 5, warm_ups=1
    )
    sizes = []
    for steps in 10, 100:
        tracemalloc.start()
        probed(steps)
        sizes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    print(
        f"100 steps against 10: {seconds['long'] / seconds['short']:.1f} times the time (without the probe, "
        f"{seconds['bare long'] / seconds['bare short']:.1f}), and "
        f"{sizes[1] / sizes[0]:.1f} times the probe's Python memory ({size_text(sizes[1])})."
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name, build, batch in CASES:
        model, inputs = build(batch)
        model.reentrant = False
        beside_others(name, model, inputs)
    on_a_longer_run()


if __name__ == "__main__":
    main()
