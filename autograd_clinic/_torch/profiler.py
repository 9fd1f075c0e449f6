"""Reads the allocator's events from PyTorch's profiler, as one flat list in time order."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd.profiler import profile

from .._interrupts import allow_interrupt, contextmanager
from . import UnsupportedTorch
from .thread_state import OWN_WORK, repaired_after_interrupt, self_test

_NOTE = "clinic#"
_NODE = "autograd::engine::evaluate_function"
_one_at_a_time = threading.RLock()  # the profiler is process-wide, and widgets may call from another thread
_notes_written = 0  # by any recording
_POLL_SECONDS = 0.05  # how long an interrupt may have to wait
_PATIENCE_SECONDS = 30  # a block that calls no PyTorch for this long may well be waiting for ours


class Scope(NamedTuple):
    """What was running when an event happened."""

    operation: int = 0  # identifies the outermost tensor operation; 0 outside any
    differentiable: bool = False  # that operation ran with gradients on
    nodes: tuple[int, ...] = ()  # sequence numbers of the running backward nodes, outermost first
    optimizer: bool = False
    gathering: bool = False  # FSDP is gathering parameters
    collective: int = 0  # identifies a call that exchanges tensors with other ranks
    flattening: bool = False  # tensors are being copied into one, as DDP does to send them


class Memory(NamedTuple):
    """An allocation, or with a negative size a release."""

    device: torch.device
    address: int
    size: int


class Event(NamedTuple):
    """`value` is a Memory, a note, or the sequence number that ties an operation to its backward node."""

    nanoseconds: int
    kind: Literal["memory", "note", "operation", "node", "optimizer"]
    value: Any
    scope: Scope


class Recording:
    """Collects notes while the profiler runs. Afterwards `events` has them among the allocator's events."""

    def __init__(self) -> None:
        self.notes: list[object] = []
        self.events: list[Event] = []

    def note(self, value: object) -> None:
        """Place `value` in the stream of events, at this moment."""
        global _notes_written
        _notes_written += 1
        self.notes.append(value)
        torch.autograd._enable_record_function(True)
        with torch._C._profiler._RecordFunctionFast(f"{_NOTE}{len(self.notes) - 1}"):
            pass

    def skip_operations(self) -> None:
        """Until the next note, record this thread's allocations alone, which costs far less."""
        torch.autograd._enable_record_function(False)


class ProfilerBusy(RuntimeError):
    """PyTorch runs one profiler at a time."""


@contextmanager
def profiler_reserved(wait: bool = True) -> Iterator[None]:
    """Take the process's one profiler. Another thread's recording is waited for, as long as it is growing."""
    progress, since = _notes_written, time.monotonic()
    while not _one_at_a_time.acquire(timeout=_POLL_SECONDS if wait else 0):
        allow_interrupt()
        if progress != _notes_written:
            progress, since = _notes_written, time.monotonic()
        if not wait or time.monotonic() - since > _PATIENCE_SECONDS:
            raise ProfilerBusy(
                "Another thread is inside a track_memory block that does not end, and PyTorch runs one "
                "profiler at a time. Let each block finish before the next begins."
            )
    try:
        if _is_profiling():
            raise ProfilerBusy(
                "Memory cannot be measured inside another profiler or another track_memory block: PyTorch "
                "runs one profiler at a time, and the outer one would lose its events. Run them in turn."
            )
        _check()
        yield
    finally:
        _one_at_a_time.release()


def _is_profiling() -> bool:
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


@contextmanager
def record(recording: Recording) -> Iterator[None]:
    """Profile the block, under `profiler_reserved`. If an exception leaves it, its events are not read."""
    with _quiet():
        profiler = profile(profile_memory=True, use_kineto=True).__enter__()
        try:
            with repaired_after_interrupt():  # a range that ends in a later profile would crash Python
                yield
        finally:
            torch.autograd._enable_record_function(True)
            if is_ours := torch.autograd._profiler_enabled():
                profiler.__exit__(None, None, None)
    if not is_ours:
        raise ProfilerBusy(
            "Another profiler ran inside this track_memory block and took its events, since PyTorch "
            "runs one profiler at a time. Move the other profiler out of the block."
        )
    allow_interrupt()
    with collector_paused():
        recording.events = _flatten(profiler.kineto_results.experimental_event_tree(), recording.notes)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Reading a long record makes many objects and no cycles, so Python's collector would only waste time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _flatten(roots: list[Any], notes: list[object]) -> list[Event]:
    """Walk the profiler's tree. Each attribute of a raw event is a slow call, so read only those needed."""
    events: list[Event] = []
    pending = [(iter(roots), Scope())]
    while pending:
        siblings, outer = pending[-1]
        for raw in siblings:
            name = raw.name
            if name == "[memory]":
                fields = raw.extra_fields
                memory = Memory(fields.device, fields.ptr, fields.alloc_size)
                events.append(Event(raw.start_time_ns, "memory", memory, outer))
                continue
            if name == OWN_WORK:
                events += _releases_in(raw, outer)
                continue
            is_aten = name.startswith("aten::")
            # Below an operation that runs with gradients off, only the allocations matter.
            plain = is_aten and outer.operation and not outer.differentiable
            scope = outer if plain else _read(raw, name, is_aten, outer, notes, events)
            if children := raw.children:
                pending.append((iter(children), scope))
                break
        else:
            pending.pop()
    if len({root.start_tid for root in roots}) > 1:  # on CUDA, backward has a thread of its own
        events.sort(key=lambda event: event.nanoseconds)
    return events


def _releases_in(raw: Any, scope: Scope) -> Iterator[Event]:
    for child in raw.children:
        if child.name != "[memory]":
            yield from _releases_in(child, scope)
        elif (fields := child.extra_fields).alloc_size < 0:
            yield Event(
                child.start_time_ns, "memory", Memory(fields.device, fields.ptr, fields.alloc_size), scope
            )


def _read(
    raw: Any, name: str, is_aten: bool, scope: Scope, notes: list[object], events: list[Event]
) -> Scope:
    """Add what `raw` says to `events`, and return the scope of its children."""
    start = raw.start_time_ns
    if name.startswith(_NOTE):
        events.append(Event(start, "note", notes[int(name.removeprefix(_NOTE))], scope))
    elif name.startswith(_NODE):
        scope = Scope(nodes=(*scope.nodes, raw.extra_fields.sequence_number))
        events.append(Event(start, "node", None, scope))
    elif name.startswith("Optimizer.step#"):
        scope = scope._replace(optimizer=True)
        events.append(Event(start, "optimizer", None, scope))
    elif name.startswith("FSDP::all_gather"):
        scope = scope._replace(gathering=True)
    elif name.startswith("c10d::"):
        scope = scope._replace(collective=start)
    elif name.startswith("gloo:"):  # its worker thread: what that makes and frees is scratch space
        scope = scope._replace(operation=start)
    else:
        sequence = getattr(raw.extra_fields, "sequence_number", -1)
        if is_aten and not scope.operation:
            scope = Scope(start, sequence >= 0, *scope[2:])
            if name == "aten::flatten_dense_tensors":
                scope = scope._replace(flattening=True)
        if sequence >= 0 and sequence not in scope.nodes[-1:]:
            events.append(Event(start, "operation", sequence, scope))
    return scope


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the profiler's start and stop lines, and its remark on each tensor older than the profile."""
    with ExitStack() as undo:
        if "KINETO_LOG_LEVEL" not in os.environ:
            os.environ["KINETO_LOG_LEVEL"] = "6"
            undo.callback(os.environ.pop, "KINETO_LOG_LEVEL", None)
        if (level := _native_log_level()) is not None:
            undo.callback(setattr, level, "value", level.value)
            level.value = max(level.value, 2)  # errors only
        yield


@cache
def _native_log_level() -> ctypes.c_int | None:
    """The variable behind TORCH_CPP_LOG_LEVEL, which PyTorch reads only at import. It has no setter."""
    folder = Path(torch.__file__).parent / "lib"
    for library, symbol in (
        ("libc10.so", "FLAGS_caffe2_log_level"),
        ("libc10.dylib", "FLAGS_caffe2_log_level"),
        ("c10.dll", "?FLAGS_caffe2_log_level@@3HA"),
    ):
        for path in (str(folder / library), library):  # conda keeps it outside the package
            with suppress(OSError, ValueError):
                return ctypes.c_int.in_dll(ctypes.CDLL(path), symbol)
    return None


@cache
def _check() -> None:
    recording = Recording()
    with self_test("the profiler's event tree has changed"), record(recording):
        recording.note("before")
        recording.skip_operations()
        address = torch.empty(4096, dtype=torch.uint8, device="cpu").data_ptr()
    seen = [event.value for event in recording.events if event.kind in ("note", "memory")]
    cpu = torch.device("cpu")
    if seen != ["before", Memory(cpu, address, 4096), Memory(cpu, address, -4096)]:
        raise UnsupportedTorch("the profiler did not report a known allocation")
