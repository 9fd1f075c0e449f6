"""Lesson 03's checks."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint_sequential

from autograd_clinic._text import device_text, size_text
from autograd_clinic.memory import track_memory

from .._device import lesson_device
from ..models.multitask import MultiTaskNet
from ..scenarios.gradients import gradients
from .marking import RTOL, SLACK, Wrong, check, require_gradients

_ONE_GRAPH = 1.2  # of the plain peak: room for the norms' scratch space, but not for a second graph
_LEAN_TARGET = 0.7  # of the plain peak, which a few checkpointed segments get under
_MOST_RUNS = 2  # of a layer: the forward pass, and one replay
_NO_BACKWARD = "`grad` only returns gradients. It takes a `backward()` of the weighted total to fill `.grad`."
_NOT_THE_TOTAL = (
    "The model needs the gradient of the weighted total, once, added to what `.grad` held before."
)


class _Case:
    """Four tasks with unequal weights, and the right answers from plain PyTorch."""

    def __init__(self) -> None:
        device = lesson_device()
        self.model, self.x = MultiTaskNet(4).to(device), torch.randn(2048, 64).to(device)
        self.shared, self.targets = self.model.shared.weight, list(torch.randn(4, 2048, 1).to(device))
        self.weights = torch.tensor([0.5, 1.7, 1.2, 0.6], device=device)
        losses = self.losses()
        self.values = torch.stack(losses).detach()
        self.norms = torch.stack(
            [torch.autograd.grad(v, self.shared, retain_graph=True)[0].norm() for v in losses]
        )
        self.plain_peak = self.peak(lambda: (self.weights @ torch.stack(self.losses())).backward())
        self.gradients = gradients(self.model)

    def losses(self) -> list[Tensor]:
        return self.model.losses(self.x, self.targets)

    def peak(self, step: Callable[[], object]) -> int:
        self.model.zero_grad()
        with track_memory(self.model) as trace:
            step()
        return trace.peak

    def require_gradients(self) -> None:
        require_gradients(
            gradients(self.model), self.gradients, if_missing=_NO_BACKWARD, if_wrong=_NOT_THE_TOTAL
        )

    def require_norms(self, found: object, if_last_wrong: str = "") -> None:
        norms = self.vector(found, "norms")
        close = torch.isclose(norms, self.norms, rtol=RTOL)
        if torch.allclose(norms, self.weights * self.norms, rtol=RTOL):
            raise Wrong("Your norms include the task weights. Return the norms of the unweighted gradients.")
        if not close.all():
            task = close.tolist().index(False)
            advice = if_last_wrong if task == len(close) - 1 else ""
            raise Wrong(
                f"Your norm for task {task} is {norms[task]:.4g}, but should be {self.norms[task]:.4g}. "
                + (advice or "Each is the norm of one task's own gradient for `W`.")
            )

    def vector(self, found: Any, what: str) -> Tensor:
        items = list(found.detach().flatten()) if isinstance(found, Tensor) else found
        try:
            numbers = [float(item) for item in items]
        except (TypeError, ValueError, RuntimeError):
            numbers = []
        if len(numbers) != len(self.weights):
            raise Wrong(
                f"Return the {what} as one number for each task. This check has {len(self.weights)} tasks."
            )
        return torch.tensor(numbers).to(self.weights)

    def against_plain(self, peak: int) -> str:
        return (
            f"the peak on {device_text(lesson_device())} is {size_text(peak)}, "
            f"{peak / self.plain_peak:.0%} of a plain step's {size_text(self.plain_peak)}"
        )


@check
def check_logged_step(step: Callable[[list[Tensor], Tensor, Tensor], Any]) -> str:
    """`step(losses, weights, W)` must fill `.grad` and return `(values, norms)` that are safe to keep."""
    case, log = _Case(), []

    def loop() -> None:
        for _ in range(3):
            case.model.zero_grad()
            losses = case.losses()  # as in any loop, the last step's are alive during this forward pass
            log.append(step(losses, case.weights, case.shared))

    peak = case.peak(loop)
    if not isinstance(log[-1], tuple | list) or len(log[-1]) != 2:
        raise Wrong("Return a pair: the values of the losses, and the norms.")
    values, norms = log[-1]
    case.require_gradients()
    case.require_norms(norms)
    if not torch.allclose(case.vector(values, "losses"), case.values, rtol=RTOL):
        raise Wrong("The first of your results should hold each task's loss, unweighted.")
    for what, part in ("losses", values), ("norms", norms):
        if any(isinstance(item, Tensor) and item.requires_grad for item in part):
            raise Wrong(
                f"The {what} that you return still have a graph, so the log keeps every step's graph: "
                f"{case.against_plain(peak)}. Detach them."
            )
    if peak > _ONE_GRAPH * case.plain_peak:
        raise Wrong(
            f"The results are right, but over three steps {case.against_plain(peak)}. "
            "The last backward of a step must free the graph, so it has to come after the norms."
        )
    return f"The norms and gradients are right, and over three steps {case.against_plain(peak)}."


@check
def check_subtracted_norms(step: Callable[[list[Tensor], Tensor, Tensor], Any]) -> str:
    """`step(losses, weights, W)` must return the norms with one `grad` call saved, whatever `.grad` holds."""
    case = _Case()
    passes: list[None] = []
    case.shared.register_hook(lambda _: passes.append(None))
    for earlier in False, True:
        case.model.zero_grad()
        if earlier:
            case.model.losses(case.x[:64], [target[:64] for target in case.targets])[0].backward()
            before = gradients(case.model)
            case.gradients = {
                name: value if (old := before[name]) is None else old + value
                for name, value in case.gradients.items()
                if value is not None
            }
        passes.clear()
        norms = step(case.losses(), case.weights, case.shared)
        case.require_gradients()
        advice = "`W.grad` is a weighted sum: subtract weighted gradients, and divide by the last weight."
        if earlier:
            advice = (
                "It was right while `W.grad` started empty. Subtract what was there before, too. "
                "Backward adds in place, so you need a `.clone()` of it."
            )
        case.require_norms(norms, advice)
        if len(passes) > len(case.weights):
            raise Wrong(
                f"The norms are right, but you computed a gradient for `W` {len(passes)} times. With "
                f"{len(case.weights)} tasks the trick needs {len(case.weights)}, the total's included."
            )
    return f"All {len(case.weights)} norms are right in {len(passes)} passes, with `W.grad` empty or not."


@check
def check_lean_norms(step: Callable[[MultiTaskNet, Tensor, list[Tensor], Tensor], Any]) -> str:
    """`step(model, x, targets, weights)` must return the norms in 70% of the memory, replaying once."""
    case, results = _Case(), []

    def reachable() -> None:
        hidden = checkpoint_sequential(case.model.trunk, 4, case.x, use_reentrant=False)
        (
            case.weights @ torch.stack(case.model.head_losses(case.model.shared(hidden), case.targets))
        ).backward()

    # A GPU's scratch space may raise the bar.
    most = max(_LEAN_TARGET, SLACK * case.peak(reachable) / case.plain_peak)
    runs: Counter[object] = Counter()
    for layer in case.model.trunk.modules():
        layer.register_forward_pre_hook(lambda module, _: runs.update([module]))
    peak = case.peak(lambda: results.append(step(case.model, case.x, case.targets, case.weights)))
    advice = "Call `backward()` on the weighted total, and pass `use_reentrant=False` to any checkpoint."
    require_gradients(gradients(case.model), case.gradients, if_missing=advice, if_wrong=_NOT_THE_TOTAL)
    case.require_norms(results[0])
    if (count := max(runs.values(), default=0)) > _MOST_RUNS:
        raise Wrong(
            f"The results are right, but a layer of the trunk ran {count} times. Run the forward pass once, "
            "and keep the shared layer out of the checkpoints: each `grad` call replays its segment."
        )
    if peak > most * case.plain_peak:
        raise Wrong(
            f"The results are right, but {case.against_plain(peak)}. The target is {most:.0%}. "
            "Cut the trunk into a few checkpointed segments."
        )
    return f"The norms and gradients are right, and {case.against_plain(peak)}."
