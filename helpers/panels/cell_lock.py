"""Makes widget callbacks wait for a running cell.

Some Jupyter set-ups run callbacks on a second thread. One that overlapped a cell would draw from
the cell's random numbers and appear in the cell's memory probe.
"""

import threading
from functools import cache

from IPython import get_ipython

CELL_LOCK = threading.RLock()
_thread = threading.local()


def _cell_starts(*_: object) -> None:
    if not getattr(_thread, "in_cell", False):
        CELL_LOCK.acquire()
        _thread.in_cell = True


def _cell_ends(*_: object) -> None:
    if getattr(_thread, "in_cell", False):
        _thread.in_cell = False
        CELL_LOCK.release()


@cache
def lock_while_cells_run() -> None:
    """Call this from a running cell. That cell and all later ones hold `CELL_LOCK` while they run."""
    if shell := get_ipython():
        shell.events.register("pre_run_cell", _cell_starts)
        shell.events.register("post_run_cell", _cell_ends)
        _cell_starts()
