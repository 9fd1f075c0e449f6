"""Real signals, at seeded random times, leave the model and PyTorch as they were.

CLINIC_INTERRUPTS sets how many each test sends: thousands make a thorough search.
"""

import gc
import os
import random
import signal
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_state import differences, pytorch_state, training_state

import helpers
from autograd_clinic import _interrupts
from autograd_clinic._interrupts import contextmanager, uninterruptible

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers"),
    # Python drops an interrupt that lands in a destructor, and reports that it did.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
TRIALS = int(os.environ.get("CLINIC_INTERRUPTS", "25"))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class Program:
    """It has all that can be harmed: old gradients, buffers, a written frozen weight, and random numbers."""

    def __init__(self):
        blocks = [
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()) for _ in range(3)
        ]
        self.model, self.x = nn.Sequential(*blocks), torch.randn(8, 4)
        self.model.teacher = nn.Identity()
        self.model.teacher.weight = nn.Parameter(torch.ones(4), requires_grad=False)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.train()

    def plain(self, x=None):
        with torch.no_grad():
            self.model.teacher.weight.mul_(0.5 + np.random.rand())
        return self.model(self.x if x is None else x).square().mean() * (1 + random.random())

    def checkpointed(self):
        def jittered(h):
            repr(h)  # printing holds C++ guards
            return self.model[2](h) * random.random()

        with torch.autocast("cpu"):
            h = checkpoint(self.model[0], self.x, use_reentrant=False)
        h = checkpoint(self.model[1], Doubled.apply(h.float()), use_reentrant=True)
        return checkpoint(jittered, h, use_reentrant=False).square().mean()

    def train(self):
        self.optimizer.zero_grad()
        self.plain().backward()
        self.optimizer.step()

    def audit(self):
        return [finding.code for finding in helpers.audit(self.model, self.checkpointed).findings]

    def compare(self):
        def halves(model):
            for x in self.x.chunk(2):
                self.plain(x).backward()
            self.optimizer.step()

        report = helpers.compare(self.model, lambda model: self.plain().backward(), halves)
        return [finding.code for finding in report.findings], report.unchecked

    def fit_memory(self):
        return helpers.fit_memory(self.model, self.plain, "1 GiB", self.optimizer).total_peak

    def predict_memory(self):
        def build():
            model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).to("cuda")

            def step():
                with torch.autocast("cuda"):
                    return checkpoint(model, torch.randn(8, 4, device="cuda"), use_reentrant=False).sum()

            return model, step, torch.optim.Adam(model.parameters())

        return helpers.predict_memory(build).allocated_peak

    def draw_graph(self):
        return helpers.draw_graph(self.loss, self.model).cut_off

    def track_memory(self):
        self.optimizer.zero_grad()
        with helpers.track_memory(self.model, self.optimizer) as trace:
            self.checkpointed().backward()
            self.optimizer.step()
        return trace.total_peak

    def watch(self):
        with helpers.watch(self.model) as report:
            for _ in range(4):
                self.train()
        return report.ok


class Alarm:
    """Raises `error` from a real signal: once, or again and again until the call has ended."""

    def __init__(self, error):
        self.error, self.call = error, None

    def __call__(self, number, frame):
        while frame is not None and frame.f_code is not self.call:
            frame = frame.f_back
        if frame is not None:
            raise self.error

    def interrupts(self, call, after, every):
        self.call = call.__code__
        signal.setitimer(signal.ITIMER_REAL, after, every)
        try:
            call()
        except self.error:
            return True
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False


@pytest.fixture
def alarm(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", id)  # or a signal could land in pytest's hook
    before = signal.signal(signal.SIGALRM, alarm := Alarm(KeyboardInterrupt))
    yield alarm
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("repeats", [False, True], ids=["once", "again and again"])
@pytest.mark.parametrize(
    "name", ["audit", "compare", "fit_memory", "predict_memory", "draw_graph", "track_memory", "watch"]
)
def test_nothing_is_lost(name, repeats, alarm):
    program, chance = Program(), random.Random(f"{name} {repeats}")
    program.loss = program.plain()
    call, trains = getattr(program, name), name in ("track_memory", "watch")
    call()  # the first call imports what it needs
    handler = signal.getsignal(signal.SIGINT)

    def state():
        return pytorch_state(Doubled) | ({} if trains else training_state(program.model, program.optimizer))

    start, expected = time.perf_counter(), call()
    seconds, before, stopped = time.perf_counter() - start, state(), 0
    for trial in range(TRIALS):
        after = 1e-5 + seconds * chance.random() * (trial > 0)
        stopped += alarm.interrupts(call, after, chance.uniform(2e-5, 1e-3) if repeats else 0)
        gc.collect(1)  # abandoned generators end now, if any is left
        assert differences(state(), before) == [], f"trial {trial}"
    assert stopped and call() == expected
    assert signal.getsignal(signal.SIGINT) is handler
    x = torch.ones(3, requires_grad=True)
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ["audit", "compare"])
def test_a_handlers_own_exception_is_not_blamed_on_the_step(name, alarm):
    program, alarm.error = Program(), TimeoutError

    def step(model=None):
        signal.raise_signal(signal.SIGALRM)

    def call():
        helpers.audit(program.model, step) if name == "audit" else helpers.compare(program.model, step, step)

    assert alarm.interrupts(call, 0, 0)


def test_ctrl_c_waits_for_set_up_and_clean_up_and_is_then_raised():
    done, handler = [], signal.getsignal(signal.SIGINT)

    @contextmanager
    def block(during):
        with ExitStack() as undo:
            undo.callback(done.append, "cleaned")
            if during == "set-up":
                signal.raise_signal(signal.SIGINT)
            done.append("set up")
            undo.callback(lambda: during == "clean-up" and [signal.raise_signal(signal.SIGINT) for _ in "12"])
            yield

    @uninterruptible
    def function():
        signal.raise_signal(signal.SIGINT)
        done.append("finished")

    for during in "set-up", "clean-up":
        with pytest.raises(KeyboardInterrupt), block(during):
            done.append("body")
    with pytest.raises(KeyboardInterrupt), block(None):
        function()
        done.append("too far")
    assert done == ["set up", "cleaned", "set up", "body", "cleaned", "set up", "finished", "cleaned"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_signals_that_outrun_the_guard_count_as_one(monkeypatch):
    decide, done = _interrupts._is_uninterruptible, []

    def overtaken(frame):
        signal.raise_signal(signal.SIGINT)
        return decide(frame)

    @uninterruptible
    def clean_up():
        with monkeypatch.context() as storm:
            storm.setattr(_interrupts, "_is_uninterruptible", overtaken)
            signal.raise_signal(signal.SIGINT)
        done.append("cleaned")

    with pytest.raises(KeyboardInterrupt):
        clean_up()
    assert done == ["cleaned"]


def test_signals_that_outrun_their_handler_nest_but_never_overflow_the_stack():
    calls = []

    def overtaken(number, frame):
        calls.append(number)
        signal.raise_signal(number)

    before = signal.signal(signal.SIGALRM, overtaken)
    try:
        with helpers.watch(nn.Linear(1, 1)):
            signal.raise_signal(signal.SIGALRM)
            first = len(calls)
            signal.raise_signal(signal.SIGALRM)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert 2 < first < 50 and len(calls) == 2 * first


def test_a_handler_that_the_block_sets_stays():
    def theirs(number, frame):
        pass

    try:
        with helpers.watch(nn.Linear(1, 1)):
            signal.signal(signal.SIGINT, theirs)
        assert signal.getsignal(signal.SIGINT) is theirs
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
