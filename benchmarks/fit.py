"""How `fit_memory`'s time grows with the number of blocks: `python -m benchmarks.fit`."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from helpers import fit_memory, track_memory

from .timing import machine, median_seconds

FEW, MANY, MAX_RATIO = 100, 1000, 15
BUDGET_SHARE = 0.6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.widen, self.narrow = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * self.narrow(nn.functional.gelu(self.widen(x)))


def fitting(blocks: int) -> Callable[[], object]:
    model, x = nn.Sequential(*(Block() for _ in range(blocks))), torch.randn(64, 16)

    def step() -> Tensor:
        return model(x).square().mean()

    with track_memory(model) as trace:
        step().backward()
    model.zero_grad()
    budget = int(BUDGET_SHARE * trace.total_peak)
    return lambda: fit_memory(model, step, budget)


def main() -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(machine(), flush=True)
    few, many = median_seconds({str(n): fitting(n) for n in (FEW, MANY)}, repeats=3, warm_ups=1).values()
    print(f"{FEW} blocks: {few:.2f} s. {MANY:,} blocks: {many:.1f} s.")
    print(f"That is {many / few:.1f} times as long (target: {MAX_RATIO}).")
    return int(many > MAX_RATIO * few)


if __name__ == "__main__":
    sys.exit(main())
