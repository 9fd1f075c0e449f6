"""Notices that a variable has changed, and finds the line that changes it."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._torch.checkpoints import unobserved, version_of
from ...observe.reachable import Slot
from ...observe.source import Line, is_own
from ..state import is_dense
from .passes import random_states


class Stamp(NamedTuple):
    """Stands for a value without keeping it alive."""

    identity: int | None
    detail: object  # a plain value, a container's length, or a tensor's version
    is_tensor: bool = False
    sample: str | None = None  # of a tensor's values: writing through `.data` or NumPy leaves its version


def sample_of(tensor: Tensor) -> str | None:
    if type(tensor) not in (Tensor, nn.Parameter) or not is_dense(tensor):
        return None
    try:
        flat = tensor.detach().reshape(-1)
        return repr(flat[:: len(flat) // 31 | 1].tolist())
    except RuntimeError:  # such as a tensor inside vmap
        return None


def stamp(value: Any) -> Stamp:
    kind = type(value)
    if kind in (bool, int, float, str, type(None)):
        return Stamp(None, repr(value))
    if issubclass(kind, Tensor):
        return Stamp(id(value), version_of(value), True, sample_of(value))
    if issubclass(kind, list | dict | set | deque):
        return Stamp(id(value), len(value))
    return Stamp(None if callable(value) and not hasattr(value, "training") else id(value), None)


class Watchpoint:
    """Follows a run line by line, from the start of one segment until `target` changes.

    `target` is the path of a slot that the segment can reach, or the name of a source of random numbers.
    """

    def __init__(self, segment: int, target: str) -> None:
        self.segment, self.target = segment, target
        self.found: Line | None = None
        self._read: Callable[[], object] | None = None
        self._before: object = None
        self._line: Line | None = None

    def offer(self, segment: int, slots: list[Slot]) -> None:
        if segment != self.segment:
            return
        if slot := next((slot for slot in slots if slot.path == self.target), None):
            self._before = stamp(slot.value)
            self._read = lambda: stamp(slot.read())
        elif self.target in random_states():
            self._before = random_states()[self.target]
            self._read = lambda: random_states()[self.target]

    def _value(self) -> object:
        try:
            with unobserved():
                return self._read and self._read()
        except (LookupError, ValueError, AttributeError):
            return None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        previous = sys.gettrace()
        try:
            sys.settrace(self._event)
            yield
        finally:
            sys.settrace(previous)
            self._read = None

    def _event(self, frame: FrameType, event: str, _: object) -> Any:
        if self.found or not is_own(frame.f_code.co_filename):
            return None
        if self._read is not None and self._value() != self._before:
            self.found = self._line
        running: FrameType | None = frame.f_back if event == "return" else frame
        while running is not None and not is_own(running.f_code.co_filename):
            running = running.f_back
        self._line = running and Line(running.f_code.co_filename, running.f_lineno)  # type: ignore[assignment]
        return self._event
