"""Real signals at seeded random times, once and twice in a row. `CLINIC_FUZZ=50` tries 50 times as many."""

import importlib.util
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from statistics import median

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from autograd_clinic.training.ranks import Ranks, launch, processes
from helpers import GradNorm, accumulate, run_ranks

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no interval timer")
FUZZ = int(os.environ.get("CLINIC_FUZZ", "1"))
ONCE_AND_TWICE = pytest.mark.parametrize("signals", [1, 2])


def interrupted(call, delay, gap, signals):
    """Whether `call()` was interrupted. A signal that lands outside it, in this function, is ignored.

    With no `delay`, the first signal is for the call itself to send.
    """
    left = [signals]

    def attempt():
        call()

    def handler(number, frame):
        while frame is not None and frame.f_code is not attempt.__code__:
            frame = frame.f_back
        if frame is not None:
            if left[0] > 1:
                left[0] -= 1
                signal.setitimer(signal.ITIMER_REAL, gap)
            raise KeyboardInterrupt

    # Python drops an interrupt that lands in a finalizer, and a second could land in pytest's report of that.
    report, sys.unraisablehook = sys.unraisablehook, id
    usual = signal.signal(signal.SIGALRM, handler)
    if delay is not None:
        signal.setitimer(signal.ITIMER_REAL, delay)
    try:
        attempt()
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.unraisablehook = report
        assert signal.signal(signal.SIGALRM, usual) is handler
    return False


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Net(nn.Module):
    """Its checkpoints run Python inside backward, so that a signal can land there."""

    def __init__(self):
        super().__init__()
        self.first, self.hidden, self.shared = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = checkpoint(lambda x: dropout(self.hidden(x), 0.2), self.first(x), use_reentrant=True)
        with torch.autocast("cpu"):
            x = checkpoint(lambda x: dropout(self.shared(x), 0.2), x, use_reentrant=False)
        return x.float() * random.uniform(1, 2) * np.random.uniform(1, 2)


def start(model):
    """Gradients of each kind: none, zeros and others."""
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    for index, parameter in enumerate(model.parameters()):
        parameter.grad = [torch.randn_like(parameter), None, torch.zeros_like(parameter)][index % 3]


def state(model):
    return {
        "weights": [parameter.tolist() for parameter in model.parameters()],
        "gradients": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "hooks": [len(parameter._backward_hooks or ()) for parameter in model.parameters()],
        "random": (torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.get_state()[2]),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
    }


def assert_all_or_nothing(model, prepare, signals):
    """`prepare()` returns the call to interrupt, and a function that reads any further state."""

    def fresh():
        start(model)
        call, more = prepare()
        return call, lambda: (state(model), more())

    call, read = fresh()
    before = read()
    call()
    finished = read()
    duration = median(seconds(fresh()[0]) for _ in range(9))
    chance, outcomes = random.Random(signals), Counter()
    for _ in range(60 * FUZZ):
        call, read = fresh()
        tensors = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        stopped = interrupted(call, chance.uniform(0, 1.2 * duration), chance.uniform(2e-5, 3e-4), signals)
        undone = stopped and read()[0]["gradients"] == before[0]["gradients"]
        assert read() == (before if undone else finished)
        assert all(parameter.grad is grad for parameter, grad in tensors)
        outcomes["undone" if undone else "finished, then raised" if stopped else "not reached"] += 1
    call, read = fresh()
    call()
    print(dict(outcomes))
    assert read() == finished != before and outcomes["undone"]


@ONCE_AND_TWICE
def test_accumulate_is_all_or_nothing(signals):
    model, batches = Net(), torch.randn(2, 3, 4)

    def call():
        accumulate(model, batches, lambda x: (model(x).square().sum(), len(x)))

    assert_all_or_nothing(model, lambda: (call, list), signals)


@ONCE_AND_TWICE
@pytest.mark.parametrize("update", [True, False])
def test_gradnorm_is_all_or_nothing(update, signals):
    model, x = Net(), torch.randn(3, 4)

    def losses():
        return list(model(x).square().mean(0)[:2])

    begun = GradNorm(model.shared, 2)
    begun.backward(losses())
    begun.backward(losses(), update=False)

    def prepare():
        balancer, found = deepcopy(begun, {id(p): p for p in model.parameters()}), losses()

        def read():
            held = [tensor.tolist() for tensor in (balancer._held_losses, *balancer._held_gradients)]
            return balancer.state_dict(), balancer.norms.tolist(), held

        return lambda: balancer.backward(found, update=update), read

    assert_all_or_nothing(model, prepare, signals)


@pytest.mark.parametrize("tool", ["accumulate", "GradNorm"])
def test_an_error_at_the_end_of_backward_changes_nothing(tool):
    model, x = Net(), torch.randn(3, 4, requires_grad=True)
    balancer = GradNorm(model.shared, 2)
    x.register_hook(lambda _: (torch.rand(1), 1 / 0))
    start(model)
    losses = list(model(x).square().mean(0)[:2])
    before = state(model), balancer.state_dict()
    with pytest.raises(ZeroDivisionError):
        if tool == "GradNorm":
            balancer.backward(losses)
        else:
            accumulate(model, [x.detach(), x], lambda x: (model(x).sum(), 1))
    assert (state(model), balancer.state_dict()) == before


@pytest.mark.slow
def test_an_interrupt_on_one_rank_leaves_the_ranks_in_step():
    def work(rank, world_size):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        wrapper, x = nn.parallel.DistributedDataParallel(model), torch.full((1, 2), rank + 1.0)

        def interrupt(*_):
            if rank == 1:
                signal.raise_signal(signal.SIGINT)

        def outcome(call):
            model.zero_grad()
            ending = "returned"
            try:
                call()
            except (KeyboardInterrupt, RuntimeError) as error:
                ending = type(error).__name__
            assert "forward" not in vars(wrapper)
            return ending, None if model[0].bias.grad is None else model[0].bias.grad.tolist()

        def by_accumulate():
            accumulate(wrapper, [x], lambda x: (wrapper(x).square().sum(), 1))

        def by_gradnorm():
            GradNorm(model[1], 2).backward(list(wrapper(x)[0].square()))

        with model[1].bias.register_hook(interrupt):
            stopped = outcome(by_accumulate), outcome(by_gradnorm)
        return *stopped, outcome(by_accumulate), outcome(by_gradnorm)

    first, second = run_ranks(work, backend="gloo")
    right = first[2][1]
    assert (first[0], second[0]) == (("RuntimeError", None), ("KeyboardInterrupt", None))
    assert first[1] == first[3] and second[1] == ("KeyboardInterrupt", first[3][1])
    assert first[2:] == second[2:] and first[3] == ("returned", pytest.approx(right))


@pytest.fixture
def job(tmp_path, monkeypatch):
    """From a module that was loaded by its path, which cloudpickle's registry must be told of."""
    (tmp_path / "far.py").write_text("def job(rank, world_size):\n    return rank\n")
    spec = importlib.util.spec_from_file_location("far_away", tmp_path / "far.py")
    monkeypatch.setitem(sys.modules, "far_away", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.job


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Processes are known by their environment, which also finds one that has lost its parent."""
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("CLINIC_TEST", str(tmp_path))
    processes.end_idle_parents()
    registry, began = cloudpickle.list_registry_pickle_by_value(), time.time() - 5

    def find():
        found = [*temporary.iterdir(), *cloudpickle.list_registry_pickle_by_value() ^ registry]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.create_time() > began and process.environ().get("CLINIC_TEST") == str(tmp_path):
                    found.append(process)
        return found

    yield find
    processes.end_idle_parents()


@pytest.mark.slow
@ONCE_AND_TWICE
@pytest.mark.parametrize("how", ["forked", "spawned", "kept"])
def test_ranks_leave_nothing(how, signals, job, leftovers, monkeypatch):
    """Ranks take seconds to start, so most signals come early. The last ones come at any stage of a job."""
    monkeypatch.setattr(launch, "CAN_FORK", launch.CAN_FORK and how == "forked")
    ranks, chance, outcomes = Ranks(backend="gloo"), random.Random(signals), Counter()

    def call():
        return ranks.run(job) if how == "kept" else run_ranks(job, backend="gloo")

    def try_at(delay):
        stopped = interrupted(call, delay, 10 ** chance.uniform(-4, -1.5), signals)
        outcomes["stopped" if stopped else "not reached"] += 1
        return stopped

    for _ in range(15 * FUZZ):
        if try_at(10 ** chance.uniform(-4.5, -1.5)):
            assert leftovers() == []
        ranks.close()
        processes.end_idle_parents()
    for _ in range(FUZZ):
        cold = seconds(call)
        stopped = try_at(chance.uniform(0, cold if how == "spawned" else seconds(call)))
        if processes._idle or ranks._group is not None:  # the signal came before the job or after it
            outcomes["outside the job"] += stopped
            assert call() == [0, 1]
            ranks.close()
            processes.end_idle_parents()
        assert leftovers() == []
    assert call() == [0, 1] and outcomes["stopped"]
    ranks.close()
    print(dict(outcomes))


@pytest.mark.slow
@pytest.mark.parametrize("fork", [True, False])
def test_two_interrupts_25_ms_apart_stop_ranks_that_spin(fork, leftovers, monkeypatch):
    monkeypatch.setattr(launch, "CAN_FORK", launch.CAN_FORK and fork)
    caller = os.getpid()

    def spin(rank, world_size):
        torch.distributed.barrier()
        if rank == 0:
            os.kill(caller, signal.SIGALRM)
        while True:
            pass

    assert interrupted(lambda: run_ranks(spin, backend="gloo"), None, 0.025, signals=2)
    assert leftovers() == []
