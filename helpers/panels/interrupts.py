"""Lets the kernel's interrupt stop a run that has a thread of its own. An idle kernel would ignore it."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_RETRY_SECONDS = 0.02
running: set[Callable[[], None]] = set()  # what stops each such run


def stop_all(*_: object) -> None:
    for stop in list(running):
        stop()


def hear_while_idle() -> None:
    """Call it from a widget's callback. The kernel swaps its own handler in and out around each message."""
    if threading.current_thread() is not threading.main_thread() or not running:
        return
    if signal.getsignal(signal.SIGINT) in (signal.SIG_IGN, stop_all):
        signal.signal(signal.SIGINT, stop_all)
        return
    with suppress(RuntimeError):  # there is no event loop, and so no kernel
        asyncio.get_running_loop().call_later(_RETRY_SECONDS, hear_while_idle)
