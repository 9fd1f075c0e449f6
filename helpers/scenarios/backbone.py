"""The backbone that stops learning: checkpoints, the input's flag and frozen stages, in any combination."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from autograd_clinic.data.dataset import Split
from autograd_clinic.memory import track_memory
from autograd_clinic.memory.trace import Trace

from ..models import PyramidNet
from ..models.vision import MiniaturePyramid
from .gradients import Gradients, gradients, same_gradients, within

STAGES = ("stage1", "stage2", "stage3", "stage4")
PARTS = {**{stage: f"backbone.{stage}" for stage in STAGES}, "neck": "neck", "head": "head"}
BATCH_SIZE = 16

Status = Literal["learns", "frozen", "no gradient", "partial gradient"]


@dataclass(frozen=True)
class Settings:
    use_reentrant: bool | None = None  # None: no checkpoints
    input_requires_grad: bool = False
    frozen: tuple[str, ...] = ()
    method: Literal["flag", "no_grad", "detach"] = "flag"

    @property
    def reference(self) -> "Settings":
        """What the learner means by these settings: the same stages frozen, and nothing else changed."""
        return replace(Settings(), frozen=self.frozen)

    def source(self) -> str:
        """The code that these settings stand for. It is also the code that runs."""
        lines = ["images.requires_grad_()"] if self.input_requires_grad else []
        if self.method == "flag":
            lines += [f"{stage}.requires_grad_(False)" for stage in self.frozen]
        elif self.method == "no_grad":
            lines += [f"{stage} = torch.no_grad()({stage})" for stage in self.frozen]
        for number, stage in enumerate(STAGES, 1):
            given = "images" if number == 1 else f"map{number - 1}"
            call = f"{stage}({given})"
            if self.use_reentrant is not None:
                call = f"checkpoint({stage}, {given}, use_reentrant={self.use_reentrant})"
            if self.method == "detach" and stage in self.frozen:
                call += ".detach()"
            lines.append(f"map{number} = {call}")
        return "\n".join(lines)

    def forward(self, model: PyramidNet | MiniaturePyramid, images: Tensor) -> Tensor:
        names: dict[str, Any] = dict(model.backbone.named_children(), torch=torch, checkpoint=checkpoint)
        names["images"] = images.detach()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            exec(self.source(), names)
        return model.head(model.neck(*(names.pop(f"map{number}") for number in (1, 2, 3, 4))))


@dataclass(frozen=True)
class Step:
    """One forward and backward pass. If backward failed there is an `error` and no `trace`.

    `loss` comes from a second forward pass, so that its graph still has the tensors that it saved.
    """

    model: PyramidNet
    loss: Tensor
    trace: Trace | None
    error: RuntimeError | None
    gradients: Gradients


def _fresh_model(device: torch.device) -> PyramidNet:
    torch.manual_seed(0)
    return PyramidNet().to(device)


def is_empty_replay(error: Exception) -> bool:
    """Whether a reentrant checkpoint found nothing to differentiate in its replay."""
    return "none of output has requires_grad" in str(error)


def step(settings: Settings, device: torch.device) -> Step:
    model = _fresh_model(device)
    images = torch.randn(BATCH_SIZE, 3, 32, 32, device=device)
    labels = torch.randint(10, (BATCH_SIZE,), device=device)

    def loss() -> Tensor:
        return cross_entropy(settings.forward(model, images), labels)

    try:
        with track_memory(model, attribute_backward=False) as trace:
            loss().backward()
    except RuntimeError as error:
        if not is_empty_replay(error):
            raise
        return Step(model, loss(), None, error.with_traceback(None), gradients(model))
    return Step(model, loss(), trace, None, gradients(model))


def statuses(found: Gradients, reference: Gradients) -> dict[str, Status]:
    """What happens to each part of the model, judged by its gradients."""
    result: dict[str, Status] = {}
    for part, path in PARTS.items():
        own, right = within(path, found), within(path, reference)
        if all(value is None for value in own.values()):
            result[part] = "frozen" if all(value is None for value in right.values()) else "no gradient"
        else:
            result[part] = "learns" if same_gradients(own, right) else "partial gradient"
    return result


def train(settings: Settings, images: Split, steps: int, device: torch.device) -> Iterator[float]:
    """The loss at each step. Every call starts from the same weights and sees the same batches."""
    model = _fresh_model(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for batch, labels in images.batches(32, steps=steps, device=device):
        optimizer.zero_grad()
        loss = cross_entropy(settings.forward(model, batch), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()
