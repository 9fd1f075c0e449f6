"""`track_memory`: starts the recording, and turns it into a trace."""

import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn
from torch.optim import Optimizer

from .._interrupts import allow_interrupt, contextmanager
from .._torch.profiler import Event, Recording, collector_paused, profiler_reserved, record
from .._torch.tensors import refuse_fake_tensors
from .._torch.thread_state import self_test
from ..observe import listening
from .labels import Labeller
from .ledger import read_events
from .limit import OperationLimit
from .shortage import advice_for, is_out_of_memory
from .trace import Trace


class UnreadableDevice(ValueError):
    pass


@contextmanager
def track_memory(
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    device: torch.device | str | None = None,
    max_operations: int = 100_000,
    attribute_backward: bool = True,
) -> Iterator[Trace]:
    """Measure the tensor memory that a block of code uses, on CPU or CUDA.

        with track_memory(model, optimizer) as trace:
            model(x).sum().backward()
            optimizer.step()
        print(trace)

    `model` and `optimizer` let the trace count tensors that exist already. `device` defaults to the
    GPU that the block allocates on, or else the CPU. On CUDA, `torch.cuda`'s peak counters are reset.
    `attribute_backward=False` is quicker, and does not tell which module and line backward allocates for.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"track_memory takes an nn.Module first, not {type(model).__name__}. "
            "Leave it out to measure plain functions, or pass optimizer= by name."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"track_memory takes a torch.optim optimizer second, not {type(optimizer).__name__}.")
    refuse_fake_tensors(() if model is None else model.parameters())
    chosen = choose_device(model, device)
    trace, recording = Trace(), Recording()
    labeller = Labeller(recording, model, optimizer, _gpus_in_use(chosen), attribute_backward)
    for gpu in labeller.gpus:
        _take_workspaces(gpu)
    limit, shortage = OperationLimit(max_operations), None
    with profiler_reserved(), listening(limit, labeller), record(recording):
        labeller.synchronize()
        for gpu in labeller.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        recording.note("start")
        with labeller.counting_existing():
            try:
                yield trace
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                shortage = error
    allow_interrupt()
    with collector_paused():
        measured = read_events(recording.events, chosen or _device_used(recording.events))
    if measured.device.type == "cuda":
        measured = measured._replace(
            cuda_allocated_peak=torch.cuda.max_memory_allocated(measured.device),
            cuda_reserved_peak=torch.cuda.max_memory_reserved(measured.device),
        )
    trace._measurement = measured._replace(kinds=labeller.kinds())
    if shortage is not None:
        trace.out_of_memory = advice_for(trace.breakdown, shortage)
        try:
            raise shortage
        finally:
            del shortage  # or this frame and its traceback would keep each other alive
    if labeller.unseen:
        _warn(
            f"{labeller.unseen} ran on another thread, whose memory track_memory cannot see and has not "
            "counted. Put the `with track_memory(...)` block on the thread that runs the model."
        )
    if failure := labeller.failure or limit.failure:
        _warn(
            f"track_memory's own recording failed ({failure}). The peaks hold, but categories, modules and "
            "lines are unchecked from then on."
        )


def _take_workspaces(gpu: torch.device) -> None:
    """cuBLAS keeps one for each thread from its first product on. It is neither activation nor gradient."""
    with self_test("a small matrix product fails"), suppress(torch.OutOfMemoryError):
        weight = torch.ones(8, 8, device=gpu, requires_grad=True)
        nn.functional.linear(weight, weight, weight[0]).sum().backward()


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=5)  # the user's `with`, behind two context managers


def choose_device(model: nn.Module | None, device: torch.device | str | None) -> torch.device | None:
    """The device to measure, or None if only the block's own allocations can tell."""
    if device is None:
        places = [] if model is None else [parameter.device for parameter in model.parameters()]
        device = next((place for place in places if place.type != "cpu"), None)
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UnreadableDevice(
            f"track_memory cannot measure '{device}' here: it reads the allocators of the CPU and of an "
            "available CUDA GPU. Move the model and its inputs with .to('cpu'), and measure there."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _gpus_in_use(chosen: torch.device | None) -> list[torch.device]:
    if chosen is not None:
        return [chosen] if chosen.type == "cuda" else []
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.device("cuda", index) for index in range(count) if torch.cuda.memory_reserved(index)]


def _device_used(events: list[Event]) -> torch.device:
    devices = (event.value.device for event in events if event.kind == "memory" and event.value.size > 0)
    return choose_device(None, next((d for d in devices if d.type != "cpu"), None)) or torch.device("cpu")
