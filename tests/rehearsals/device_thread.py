"""Rehearses one side of CUDA on the CPU: backward runs on another thread. It is not a run on a GPU.

    pytest -p rehearsals.device_thread tests/memory

    with device_thread():
        loss.backward()

For CUDA tensors the engine runs backward on a thread of its own, and gives it a copy of the caller's
`at::ThreadLocalState`: grad mode, modes, saved-tensor hooks, the profiler. Nothing of Python's goes along.
That class has no Python binding, so it is reached here through its symbols in PyTorch's Linux library.
"""

import _thread
import ctypes
import queue
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.autograd.variable import Variable

from autograd_clinic._interrupts import uninterruptible
from autograd_clinic._torch.patching import patch

LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
SYMBOLS = {
    "construct": "_ZN2at16ThreadLocalStateC1Ev",
    "install": "_ZN2at16ThreadLocalState19setThreadLocalStateERKS0_",
    "destruct": "_ZN2at16ThreadLocalStateD1Ev",
}
STATE_BYTES = 8192  # several times the size of the class


class Unavailable(RuntimeError):
    """This system cannot run the rehearsal."""


@cache
def state_methods():
    """The destructor is not exported. `nm` tells how far it lies from the constructor, which is."""
    if sys.platform != "linux" or not shutil.which("nm"):
        raise Unavailable("the device thread needs PyTorch's Linux library, and binutils' nm to read it")
    with subprocess.Popen(["nm", "--no-sort", LIBRARY], stdout=subprocess.PIPE, text=True) as listing:
        rows = [line.split() for line in listing.stdout if "ThreadLocalState" in line]
    offsets = {row[-1]: int(row[0], 16) for row in rows if row[0] != "U"}
    if not offsets.keys() >= set(SYMBOLS.values()):
        raise Unavailable("this build of PyTorch does not list the symbols of at::ThreadLocalState")
    constructor = ctypes.cast(ctypes.PyDLL(str(LIBRARY))[SYMBOLS["construct"]], ctypes.c_void_p)
    base = constructor.value - offsets[SYMBOLS["construct"]]
    method = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)  # it keeps the GIL: the state holds Python objects
    return {name: method(base + offsets[symbol]) for name, symbol in SYMBOLS.items()}


@contextmanager
def captured_state():
    """A copy of this thread's `ThreadLocalState`, freed when the block ends."""
    state = ctypes.create_string_buffer(STATE_BYTES)
    state_methods()["construct"](state)
    try:
        yield state
    finally:
        state_methods()["destruct"](state)


def as_part_of_torch(function):
    """The real engine has no Python frames, so a search for the user's line must pass over these."""
    function.__code__ = function.__code__.replace(co_filename=torch.__file__)
    return function


class ThreadedEngine:
    """Stands in for the autograd engine. `passes` counts the backward passes that changed threads."""

    def __init__(self, engine):
        self.engine, self.passes = engine, 0
        self.jobs, self.stopped = queue.SimpleQueue(), queue.SimpleQueue()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    @as_part_of_torch
    def run_backward(self, *args, **kwargs):
        if torch._C._current_graph_task_id() != -1:  # a nested pass stays on its thread
            return self.engine.run_backward(*args, **kwargs)
        return self.hand_over(args, kwargs)

    @uninterruptible  # the real caller waits in C++, where no signal handler runs
    @as_part_of_torch
    def hand_over(self, args, kwargs):
        self.passes += 1
        done, outcome = queue.SimpleQueue(), {}
        with captured_state() as state:
            self.jobs.put((state, args, kwargs, outcome, done))
            done.get()
        if "error" in outcome:
            raise outcome.pop("error")  # popped, so that its traceback makes no cycle with this frame
        return outcome["result"]

    @as_part_of_torch
    def serve(self):
        install = state_methods()["install"]
        with captured_state() as idle:
            for state, args, kwargs, outcome, done in iter(self.jobs.get, None):
                install(state)
                try:
                    outcome["result"] = self.engine.run_backward(*args, **kwargs)
                except BaseException as error:
                    outcome["error"] = error
                install(idle)
                del args, kwargs, outcome  # a waiting thread keeps no tensor alive
                done.put(None)
        self.stopped.put(None)


@contextmanager
def device_thread():
    """Run each outermost backward pass on one other thread, until the block ends."""
    state_methods()
    engine = ThreadedEngine(Variable._execution_engine)
    _thread.start_new_thread(engine.serve, ())  # `threading` would put frames of its own beneath
    try:
        with patch(Variable, "_execution_engine", engine):
            yield engine
    finally:
        engine.jobs.put(None)
        engine.stopped.get()


def skip_if_unavailable():
    try:
        state_methods()
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session", autouse=True)
def backward_on_a_device_thread(pytestconfig):
    """As a plugin. The summary says how much was rehearsed; processes that the tests start are not."""
    skip_if_unavailable()
    with device_thread() as engine:
        yield
    pytestconfig.stash[PASSES] = engine.passes


PASSES = pytest.StashKey[int]()


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"{config.stash.get(PASSES, 0)} backward passes ran on the device thread")
