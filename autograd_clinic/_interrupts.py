"""Makes an interrupt wait while an instrument is changing something, or changing it back.

Python runs a signal's handler between any two calls, even before the first line of an `__exit__`, so
`try` and `finally` alone cannot promise a clean-up. While an instrument is on, each handler stands behind a
guard. The guard looks at the stack: inside set-up or clean-up it holds the signal until they are done, and
anywhere else it runs the handler at once.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, ten times as slowly
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SIGNALS = sorted(map(int, signal.valid_signals()))
_held: dict[int, "_Guard"] = {}
_MOST_NESTED = 10  # more than 1, since a second Ctrl-C must reach a handler that is still busy


def uninterruptible(function: Callable[P, T]) -> Callable[P, T]:
    """A signal that arrives during this function is handled when it ends. So it must never block for long."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _needs_guards(sys._getframe().f_back):
            return function(*args, **kwargs)
        guards: dict[int, _Guard] = {}
        try:
            _add_guards(guards)
            return function(*args, **kwargs)
        finally:
            _remove_guards(guards)
            while _held:
                allow_interrupt()

    return call


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, "Context[T]"]:
    """Like `contextlib.contextmanager`, but the code before and after the `yield` is uninterruptible.

    An `ExitStack` is safe inside such a function, and nowhere else.
    """
    plain = contextlib.contextmanager(function)

    @wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> Context[T]:
        return Context(partial(plain, *args, **kwargs))

    return make


def allow_interrupt() -> None:
    """Handle the signals that are being held. Long set-up work calls this wherever it can safely fail."""
    if _held and threading.current_thread() is threading.main_thread():
        number, guard = _held.popitem()
        try:
            guard.run(number, sys._getframe())
        finally:
            allow_interrupt()


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` came from outside the running code: Ctrl-C, an exit, or a signal's handler."""
    return not isinstance(error, Exception) or hasattr(error, "raised_by_signal")


class Context(contextlib.ContextDecorator, Generic[T]):
    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make: Any = make
        self._guards: dict[int, _Guard] = {}

    def _recreate_cm(self) -> "Context[T]":
        return Context(self._make)

    def __enter__(self) -> T:
        self._plain, self._make = self._make(), None  # the arguments live no longer than the block
        if not _needs_guards(sys._getframe().f_back):
            return self._plain.__enter__()
        entered = False
        try:
            _add_guards(self._guards)
            value = self._plain.__enter__()
            entered = True
            while _held:
                allow_interrupt()
        except BaseException:
            try:
                if entered:
                    self._plain.__exit__(*sys.exc_info())
            finally:
                _remove_guards(self._guards)
                allow_interrupt()
            raise
        return value

    def __exit__(self, *error: Any) -> bool | None:
        outermost = _needs_guards(sys._getframe().f_back)
        try:
            if outermost:
                _add_guards(self._guards)  # the block may have set handlers of its own
            return self._plain.__exit__(*error)
        finally:
            _remove_guards(self._guards)
            while outermost and _held:
                allow_interrupt()


_UNINTERRUPTIBLE = {id(f.__code__) for f in (uninterruptible(id), Context.__enter__, Context.__exit__)}


class _Guard:
    has_fired = is_deciding = False
    nested = 0  # calls of the handler that are under way
    is_retired = True  # in service only once every handler has a guard

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_deciding or self.nested >= _MOST_NESTED:
            return  # it counts as one with the signal before, or a storm of them would overflow the stack
        try:
            self.has_fired = self.is_deciding = True
            must_wait = _is_uninterruptible(frame)
        finally:
            self.is_deciding = False
        if must_wait:
            _held[number] = self
        else:
            self.run(number, frame)

    def run(self, number: int, frame: FrameType | None) -> None:
        nested = self.nested
        try:
            self.nested = nested + 1
            self.handler(number, frame)
        except Exception as error:
            vars(error)["raised_by_signal"] = True
            raise
        finally:
            self.nested = nested


def _is_uninterruptible(frame: FrameType | None) -> bool:
    while frame is not None and id(frame.f_code) not in _UNINTERRUPTIBLE:
        frame = frame.f_back
    return frame is not None


def _needs_guards(caller: FrameType | None) -> bool:
    """Handlers run on the main thread alone, and a caller that is uninterruptible has guards already."""
    return threading.current_thread() is threading.main_thread() and not _is_uninterruptible(caller)


def _add_guards(guards: dict[int, _Guard]) -> None:
    for number in [number for number, guard in _held.items() if guard.is_retired]:
        del _held[number]  # a second interrupt overtook it, and ended the call that it was meant for
    for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
        if isinstance(handler, _Guard):
            if not handler.is_retired:
                continue
            handler = handler.handler
        if callable(handler):
            guards[number] = _Guard(handler)
            _signal.signal(number, guards[number])
    for guard in guards.values():
        guard.is_retired = False


def _remove_guards(guards: dict[int, _Guard]) -> None:
    """A handler that has been put back may raise at once, so those that are likely to go last.

    A guard that stays all the same, or that other code puts back, passes signals on until the next call.
    """
    for guard in guards.values():
        guard.is_retired = True
    if guards and threading.current_thread() is threading.main_thread():
        try:
            number = min(guards, key=lambda number: (guards[number].has_fired, number == signal.SIGINT))
            if _signal.getsignal(number) is guards[number]:
                _signal.signal(number, guards[number].handler)
            del guards[number]
        finally:
            _remove_guards(guards)
