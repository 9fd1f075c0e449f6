"""Real training steps whose effects are all taken back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnose.state import State, preserved
from ..memory.probe import track_memory
from ..memory.trace import Trace
from .wrapping import Checkpointed, attached, detach_all


class Rehearsal:
    def __init__(
        self, model: nn.Module, step: Callable[[], Tensor], optimizer: Optimizer | None, state: State
    ) -> None:
        self.model, self.step, self.optimizer, self.state = model, step, optimizer, state

    def train(self) -> None:
        (self.model if self.optimizer is None else self.optimizer).zero_grad()
        loss = self.step()
        self.state.include_leaves(loss)
        loss.backward()
        del loss
        if self.optimizer is not None:
            self.optimizer.step()

    def measure(self, wrappers: list[Checkpointed]) -> Trace:
        with attached(wrappers), track_memory(self.model, self.optimizer, max_operations=10**7) as trace:
            self.train()
        return trace


@contextmanager
def rehearsing(
    model: nn.Module, step: Callable[[], Tensor], optimizer: Optimizer | None
) -> Iterator[Rehearsal]:
    with ExitStack() as undo:
        state = undo.enter_context(preserved(model, step))
        if optimizer is not None:
            groups = optimizer.param_groups
            state.include(nn.ParameterList([parameter for group in groups for parameter in group["params"]]))
            _preserve_optimizer(optimizer, undo)
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        detach_all(model)  # an earlier plan; `preserved` puts it back
        yield Rehearsal(model, step, optimizer, state)


def _preserve_optimizer(optimizer: Optimizer, undo: ExitStack) -> None:
    """Its tensors stay in use and their values wait on the CPU, so that a GPU need not hold them twice."""

    def remember(value: Any) -> None:
        if isinstance(value, Tensor):
            undo.callback(value.data.copy_, value.detach().to("cpu", copy=True))
        elif isinstance(value, dict | list):
            undo.callback(partial(_refill, value, copy.copy(value)))
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, nn.Parameter):
                    remember(item)

    remember(vars(optimizer))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
