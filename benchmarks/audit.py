"""What `audit` costs, beside one plain step: `python -m benchmarks.audit`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from helpers import audit
from helpers.models import conv_chain

from .timing import machine, median_seconds

MAX_RATIO = 8


def measure(blocks: nn.Sequential, x: Tensor) -> dict[str, float]:
    def checkpointed() -> Tensor:
        hidden = x
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden.square().mean()

    def plain() -> None:
        blocks.zero_grad()
        blocks(x).square().mean().backward()

    def audited() -> None:
        assert audit(blocks, checkpointed).ok

    candidates: dict[str, Callable[[], object]] = {"plain": plain, "audit": audited}
    return median_seconds(candidates, repeats=5, warm_ups=1)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(machine())
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
    for name, blocks, shape in (
        ("16 convolutions, batch 32", conv_chain(8), (32, 3, 32, 32)),
        ("transformer, 4 layers of width 128, 8 x 128 tokens", nn.Sequential(*layers), (8, 128, 128)),
    ):
        seconds = measure(blocks, torch.randn(shape))
        ratio = seconds["audit"] / seconds["plain"]
        print(f"{name}: step {1000 * seconds['plain']:.0f} ms, audit {ratio:.1f} times (target {MAX_RATIO})")


if __name__ == "__main__":
    main()
