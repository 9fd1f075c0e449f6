"""`accumulate` beside a hand-written loop, in time and peak memory: `python -m benchmarks.accumulation`."""

import gc
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from autograd_clinic._text import size_text, table_text
from helpers import accumulate, track_memory
from helpers.models.lenet import LeNet

from .timing import machine, median_seconds

MAX_RATIO, MICRO_BATCHES = 1.05, 8
Batches = list[tuple[Tensor, Tensor]]


def wide_mlp() -> nn.Module:
    return nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(1024, 1024), nn.ReLU())))


# Name, model, shape of a micro-batch, and whether zero_grad sets gradients to None.
CASES: list[tuple[str, Callable[[], nn.Module], tuple[int, ...], bool]] = [
    ("LeNet", LeNet, (64, 3, 32, 32), True),
    ("LeNet", LeNet, (4, 3, 32, 32), True),
    ("MLP, 6.3M parameters", wide_mlp, (16, 1024), True),
    ("MLP, gradients zeroed in place", wide_mlp, (16, 1024), False),
]


def by_hand(model: nn.Module, batches: Batches) -> float:
    count, total = sum(len(labels) for _, labels in batches), torch.zeros(())
    for inputs, labels in batches:
        loss = cross_entropy(model(inputs), labels, reduction="sum") / count
        loss.backward()
        total += loss.detach()
    return total.item()


def by_tool(model: nn.Module, batches: Batches) -> float:
    return accumulate(
        model, batches, lambda b: (cross_entropy(model(b[0]), b[1], reduction="sum"), len(b[1]))
    )


def measure(model: nn.Module, shape: tuple[int, ...], set_to_none: bool) -> tuple[list[float], list[int]]:
    """Seconds and peaks: the loop's first, then the tool's."""
    batches = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(MICRO_BATCHES)]

    def update(method: Callable[[nn.Module, Batches], float]) -> None:
        model.zero_grad(set_to_none)
        method(model, batches)

    steps = {"loop": partial(update, by_hand), "tool": partial(update, by_tool)}
    seconds, peaks = median_seconds(steps, repeats=41), []
    for step in steps.values():
        model.zero_grad(set_to_none)
        with track_memory(model) as trace:
            step()
        peaks.append(trace.total_peak)
    return list(seconds.values()), peaks


def main() -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # idle threads spin, and CPU time would count that
    gc.freeze()  # the collection before each timing need not visit PyTorch's own objects
    print(machine(), flush=True)
    rows = [("model", "micro-batches", "loop", "time ratio", "loop's peak", "peak ratio", "target")]
    for name, build, shape, set_to_none in CASES:
        seconds, peaks = measure(build(), shape, set_to_none)
        time, peak = seconds[1] / seconds[0], peaks[1] / peaks[0]
        figures = f"{1000 * seconds[0]:.1f} ms", f"{time:.3f}", size_text(peaks[0]), f"{peak:.3f}"
        verdict = "met" if max(time, peak) <= MAX_RATIO else "MISSED"
        rows.append((name, f"{MICRO_BATCHES} x {shape[0]}", *figures, verdict))
    print(table_text(rows))
    return int(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
