"""What `track_memory` costs, and how much of the peak it attributes: `python -m benchmarks.probe`."""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autograd_clinic._text import size_text, table_text
from helpers import track_memory

from .timing import machine, median_seconds

MAX_RATIO, ON_STEPS_OVER, MIN_SHARE = 1.6, 0.150, 0.99
MODES = {"none": None, "reentrant": True, "non-reentrant": False}


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs))
        self.shortcut = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


class Network(nn.Module):
    """A stem, blocks with one checkpoint each unless `reentrant` is None, and a head."""

    def __init__(self, stem: nn.Module, blocks: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.ModuleList(blocks), head
        self.reentrant: bool | None = None

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def resnet20(batch: int) -> tuple[Network, Tensor]:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks: list[nn.Module] = [Residual(widths[i], widths[i + 1]) for i in range(9)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return Network(nn.Sequential(conv(3, 16), nn.ReLU()), blocks, head), torch.randn(batch, 3, 32, 32)


def transformer(batch: int) -> tuple[Network, Tensor]:
    blocks: list[nn.Module] = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 128, 10))
    return Network(nn.Embedding(1000, 128), blocks, head), torch.randint(1000, (batch, 64))


def measure(model: Network, inputs: Tensor, repeats: int) -> tuple[float, float, int, float]:
    """Seconds for a bare step and for a probed one, the peak, and the share of it with a known origin."""
    optimizer = torch.optim.Adam(model.parameters())
    labels = torch.randint(10, (len(inputs),))

    def step() -> None:
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def probed() -> tuple[int, float]:
        with track_memory(model, optimizer) as trace:
            step()
        # Parameters and optimizer state are older than the block, so they have a module but no line.
        older = ("parameters", "optimizer state")
        known = sum(h.size for h in trace.at_peak if h.module and (h.line or h.category in older))
        return trace.peak, known / trace.total_peak

    seconds = median_seconds({"bare": step, "probed": probed}, repeats)
    return seconds["bare"], seconds["probed"], *probed()


CASES: list[tuple[str, Callable[[int], tuple[Network, Tensor]], int]] = [
    ("ResNet-20", resnet20, 48),
    ("transformer", transformer, 12),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the batch sizes")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # idle threads spin, and CPU time would count that
    print(machine(), flush=True)

    rows = [("model", "batch", "checkpoints", "step", "probed", "ratio", "peak", "attributed", "target")]
    for name, build, batch in CASES:
        model, inputs = build(max(2, round(batch * arguments.scale)))
        for mode, model.reentrant in MODES.items():
            bare, probed, peak, share = measure(model, inputs, arguments.repeats)
            if share < MIN_SHARE or (bare > ON_STEPS_OVER and probed > MAX_RATIO * bare):
                verdict = "MISSED"
            else:
                verdict = "met" if bare > ON_STEPS_OVER else "step too short: raise --scale"
            times = (f"{bare * 1000:.0f} ms", f"{probed * 1000:.0f} ms", f"{probed / bare:.2f}")
            rows.append((name, str(len(inputs)), mode, *times, size_text(peak), f"{share:.2%}", verdict))
    print(table_text(rows))
    return int(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
