"""The device thread does what it claims, and the instruments work under it. Neither is a run on a GPU."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from rehearsals.device_thread import device_thread, skip_if_unavailable
from torch.autograd.variable import Variable
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def available():
    skip_if_unavailable()


def during_backward(look):
    """What `look()` returns in a hook."""
    seen, x = [], torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append(look()))
    loss = x.sum()
    # Straight to the engine, since a function mode would step aside for the whole of `loss.backward()`.
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    return seen[0]


def test_backward_runs_on_one_other_thread_until_the_block_ends():
    engine = Variable._execution_engine
    with device_thread():
        first, second = during_backward(threading.get_ident), during_backward(threading.get_ident)
    assert first == second != threading.get_ident() == during_backward(threading.get_ident)
    assert Variable._execution_engine is engine


def test_results_nested_passes_and_errors_are_as_in_plain_pytorch():
    x = torch.randn(3, requires_grad=True)
    with device_thread() as engine:
        checkpoint(torch.sin, x, use_reentrant=True).sum().backward()
        assert torch.equal(x.grad, x.cos()) and engine.passes == 1
        assert torch.equal(torch.autograd.grad(x.exp().sum(), x)[0], x.exp())
        with pytest.raises(ZeroDivisionError):
            during_backward(lambda: 1 / 0)


def test_function_modes_and_saved_tensor_hooks_follow():
    calls, packed = [], []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append((func, threading.get_ident()))
            return func(*args, **kwargs or {})

    def save_a_tensor():
        with torch.enable_grad():
            torch.sin(torch.ones(7, requires_grad=True))
        return threading.get_ident()

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: packed.append(len(saved)), print)
    with device_thread(), Listener(), hooks:
        thread = during_backward(save_a_tensor)
    assert (torch.sin, thread) in calls and packed == [7] and thread != threading.get_ident()


def test_the_profiler_follows():
    with device_thread(), torch.autograd.profiler.profile() as profile:
        during_backward(lambda: torch.ones(1).cos())
    threads = {event.name: event.thread for event in profile.function_events}
    assert threads["aten::cos"] != threads["aten::sum"]


def test_a_stashed_object_follows_and_is_not_kept():
    value = torch.ones(1)
    reference = weakref.ref(value)
    with device_thread():
        torch._C._stash_obj_in_tls("rehearsal", value)
        assert during_backward(lambda: torch._C._get_obj_in_tls("rehearsal")) is value
        getattr(torch._C, "_remove_obj_from_tls", lambda key: torch._C._stash_obj_in_tls(key, None))(
            "rehearsal"
        )
        del value
        assert reference() is None


def test_pythons_own_thread_state_stays_behind():
    local, tracer = threading.local(), sys.gettrace()
    local.value = 1

    def look():
        return hasattr(local, "value"), sys.gettrace() is not None

    sys.settrace(lambda *_: None)
    try:
        plain = during_backward(look)
        with device_thread():
            rehearsed = during_backward(look)
    finally:
        sys.settrace(tracer)
    assert (plain, rehearsed) == ((True, True), (False, False))


def test_an_interrupt_waits_for_the_pass_to_end():
    steps = []

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        steps.append("finished")

    handler = signal.signal(signal.SIGINT, lambda *_: steps.append("handled"))
    try:
        with device_thread():
            during_backward(interrupt)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert steps == ["finished", "handled"]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["diagnose", "memory", "safety", "training"])
def test_the_instruments_tests_pass_under_it(folder):
    """Tests that start processes are marked slow, and so left out."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "rehearsals.device_thread", "-m", "not slow"]
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    run = subprocess.run(
        [*command, "-p", "no:cacheprovider", f"tests/{folder}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"^[1-9]\d* backward passes ran on the device thread", run.stdout, re.MULTILINE)
