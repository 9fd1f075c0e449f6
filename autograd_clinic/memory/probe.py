"""`track_memory`: starts the recording, and turns it into a trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from .._torch.profiler import Event, Recording, collector_paused, record
from .ledger import read_events
from .notes import Annotator, Enter
from .trace import Trace


@contextmanager
def track_memory(
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    device: torch.device | str | None = None,
    max_operations: int = 100_000,
) -> Iterator[Trace]:
    """Measure the tensor memory that a block of code uses, on CPU or CUDA.

        with track_memory(model, optimizer) as trace:
            model(x).sum().backward()
            optimizer.step()
        print(trace)

    `model` and `optimizer` let the trace count tensors that exist already. `device` defaults to the
    GPU that the block allocates on, or else the CPU. On CUDA, `torch.cuda`'s peak counters are reset.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"track_memory takes an nn.Module first, not {type(model).__name__}. "
            "Leave it out to measure plain functions, or pass optimizer= by name."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"track_memory takes a torch.optim optimizer second, not {type(optimizer).__name__}.")
    chosen = _choose_device(model, device)
    gpus = _gpus_in_use(chosen)

    def synchronize() -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    trace = Trace()
    with record() as recording:
        synchronize()
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        recording.note("start")
        with Annotator(recording, model, optimizer, synchronize, max_operations).watching():
            yield trace
            synchronize()
    _warn_of_unseen_modules(recording)
    with collector_paused():
        measured = read_events(recording.events, chosen or _device_used(recording.events))
    if measured.device.type == "cuda":
        measured = measured._replace(
            cuda_allocated_peak=torch.cuda.max_memory_allocated(measured.device),
            cuda_reserved_peak=torch.cuda.max_memory_reserved(measured.device),
        )
    trace._measurement = measured


def _warn_of_unseen_modules(recording: Recording) -> None:
    """Hooks fire on every thread, but the profiler follows only the block's own and autograd's."""
    seen = {id(event.value) for event in recording.events if event.kind == "note"}
    if unseen := [note for note in recording.notes if isinstance(note, Enter) and id(note) not in seen]:
        warnings.warn(
            f"{unseen[0].module} ran on another thread, whose memory track_memory cannot see and has not "
            "counted. Put the `with track_memory(...)` block on the thread that runs the model.",
            stacklevel=4,
        )


def _choose_device(model: nn.Module | None, device: torch.device | str | None) -> torch.device | None:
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
        raise ValueError(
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
    return _choose_device(None, next((d for d in devices if d.type != "cpu"), None)) or torch.device("cpu")
