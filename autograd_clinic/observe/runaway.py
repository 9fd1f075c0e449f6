"""Stops a backward pass that would call itself until memory is gone."""

from typing import Any

from .._torch.thread_state import running_node
from .events import Backward, Listener, Stop

_MOST_REENTRIES = 3  # of one node's backward inside itself. Twice can be a legitimate second derivative.
_MOST_DEPTH = 40  # of backward passes inside one another. PyTorch starts a new thread at every 60th level.


class Runaway(Stop):
    """A reentrant checkpoint's replay reads that checkpoint's own output."""


class RunawayGuard(Listener):
    def __init__(self) -> None:
        self.callers: list[Any] = []  # the node that started each running pass

    def before_backward(self, backward: Backward) -> None:
        node = running_node()
        if len(self.callers) > _MOST_DEPTH or self.callers.count(node) >= _MOST_REENTRIES:
            raise Runaway("a replay's backward keeps calling itself")
        self.callers.append(node)

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        del self.callers[-1:]
