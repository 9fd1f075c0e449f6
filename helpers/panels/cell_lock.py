"""Makes cells and panels take turns.

A long run has a thread of its own, and some Jupyter set-ups give one to every callback. One that overlapped a
cell would draw from the cell's random numbers.
"""

import threading
from functools import cache

from IPython import get_ipython

from . import interrupts

CELL_LOCK = threading.RLock()
_thread = threading.local()


def in_cell() -> bool:
    """Whether this thread is running a cell."""
    return getattr(_thread, "in_cell", False)


def _cell_starts(*_: object) -> None:
    if not in_cell():
        try:
            CELL_LOCK.acquire()
        except KeyboardInterrupt:  # IPython would run the cell all the same, beside the run that it waits for
            interrupts.stop_all()
            CELL_LOCK.acquire()
        _thread.in_cell = True


def _cell_ends(*_: object) -> None:
    if in_cell():
        _thread.in_cell = False
        CELL_LOCK.release()


@cache
def lock_while_cells_run() -> None:
    """Call this from a running cell. That cell and all later ones hold `CELL_LOCK` while they run."""
    if shell := get_ipython():
        shell.events.register("pre_run_cell", _cell_starts)
        shell.events.register("post_run_cell", _cell_ends)
        _cell_starts()
