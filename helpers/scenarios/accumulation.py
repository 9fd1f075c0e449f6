"""The accumulation loop that fails: three methods, four ways to reset, `retain_graph` and a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from autograd_clinic.data.dataset import Split
from autograd_clinic.memory import track_memory
from autograd_clinic.memory.trace import Trace

from ..models.lenet import LeNet
from .gradients import Gradients, gradients

_RESETS = {
    "new": ["outputs = outputs.new_empty(0, 10)", "targets = targets.new_empty(0)"],
    "never": [],
    "slice": ["outputs, targets = outputs[:0], targets[:0]"],
    "detach": ["outputs = outputs.detach()"],
}


@dataclass(frozen=True)
class Settings:
    method: Literal["large", "concatenate", "each"] = "large"
    size: int = 4  # images in a micro-batch
    steps: int = 4  # micro-batches in an update
    reset: Literal["new", "never", "slice", "detach"] = "new"  # only concatenation has buffers to reset
    retain_graph: bool = False
    checkpointing: bool = False

    @property
    def batch_size(self) -> int:
        return self.size * self.steps

    def source(self) -> str:
        """One update, as the code that these settings stand for. It is also the code that runs."""
        forward = "checkpoint(net, x, use_reentrant=False)" if self.checkpointing else "net(x)"
        backward = "loss.backward(retain_graph=True)" if self.retain_graph else "loss.backward()"
        loop = f"for x, y in zip(images.split({self.size}), labels.split({self.size})):"
        body = {
            "large": ["x, y = images, labels", f"loss = cross_entropy({forward}, y)", backward],
            "concatenate": [
                loop,
                f"    outputs = torch.cat([outputs, {forward}])",
                "    targets = torch.cat([targets, y])",
                "loss = cross_entropy(outputs, targets)",
                backward,
            ],
            "each": [
                loop,
                f"    loss = cross_entropy({forward}, y) / {self.steps}",
                f"    {backward}",
            ],
        }[self.method]
        reset = _RESETS[self.reset] if self.method == "concatenate" else []
        return "\n".join(["optimizer.zero_grad()", *body, "optimizer.step()", *reset])


class Loop:
    """A training loop between updates. Every loop starts from the same weights."""

    def __init__(self, settings: Settings, device: torch.device, lr: float = 0.001) -> None:
        torch.manual_seed(0)
        self.net = LeNet().to(device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=lr, momentum=0.9)
        self.losses: list[Tensor] = []
        self.rows = 0  # in the latest loss
        self._code = compile(settings.source(), "<update>", "exec")
        self._names: dict[str, Any] = {
            "torch": torch,
            "checkpoint": checkpoint,
            "cross_entropy": self._recorded_loss,
            "net": self.net,
            "optimizer": self.optimizer,
            "outputs": torch.empty(0, 10, device=device),
            "targets": torch.empty(0, dtype=torch.long, device=device),
        }

    def _recorded_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        loss = cross_entropy(outputs, labels)
        self.losses.append(loss.detach())
        self.rows = len(labels)
        return loss

    def update(self, images: Tensor, labels: Tensor) -> float:
        """Run one update, and return the mean of its losses."""
        self.losses.clear()
        self._names.update(images=images, labels=labels)
        exec(self._code, self._names)
        return torch.stack(self.losses).mean().item()

    @property
    def holds_history(self) -> bool:
        """Whether the next backward pass would walk into the graphs of past updates."""
        return self._names["outputs"].grad_fn is not None


def failure_kind(error: Exception) -> Literal["freed", "modified"] | None:
    """Which of the thread's two errors this is, if either."""
    if "backward through the graph a second time" in str(error):
        return "freed"
    return "modified" if "modified by an inplace operation" in str(error) else None


@dataclass(frozen=True)
class Outcome:
    """The second update, since the first always works. If it failed there is an `error` and no `trace`."""

    trace: Trace | None
    error: RuntimeError | None
    gradients: Gradients
    rows: int
    holds_history: bool


def second_update(settings: Settings, device: torch.device) -> Outcome:
    loop = Loop(settings, device)
    images = torch.randn(2, settings.batch_size, 3, 32, 32).to(device)
    labels = torch.randint(10, (2, settings.batch_size)).to(device)
    try:
        # Both updates are measured, so that whatever the first leaves behind is counted.
        with track_memory(loop.net, loop.optimizer, attribute_backward=False) as trace:
            loop.update(images[0], labels[0])
            loop.update(images[1], labels[1])
    except RuntimeError as error:
        if failure_kind(error) is None:
            raise
        return Outcome(None, error.with_traceback(None), {}, loop.rows, loop.holds_history)
    return Outcome(trace, None, gradients(loop.net), loop.rows, loop.holds_history)


def train(
    settings: Settings, lr: float, images: Split, updates: int, device: torch.device
) -> Iterator[float]:
    """The loss of each update. A loop that holds history is stopped after two: each would be slower."""
    loop = Loop(settings, device, lr)
    for number, batch in enumerate(images.batches(settings.batch_size, steps=updates, device=device), 1):
        yield loop.update(*batch)
        if loop.holds_history and number == 2:
            break
