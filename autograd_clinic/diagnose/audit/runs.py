"""One forward and backward pass of the user's step, from the remembered state."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..._text import shorten
from ..._torch import UnsupportedTorch
from ...memory import track_memory
from ...memory.trace import Trace
from ...observe.source import Line, raising_line
from ..state import State, Tensors, attributes_of, buffers_of, gradients_of
from .segments import Runaway, runaways_stopped

Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Failure:
    """An exception as text, since the exception itself would keep the step's tensors alive."""

    text: str
    line: Line | None
    in_backward: bool
    out_of_memory: bool
    runaway: bool
    bad_arguments: bool  # `checkpoint` itself refused how it was called


@dataclass
class Run:
    loss: Tensor | None = None
    connected: bool = True  # the loss had a graph
    gradients: Tensors = field(default_factory=dict)
    buffers_after_forward: Tensors = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)
    attributes_after_forward: Tensors = field(default_factory=dict)
    attributes: Tensors = field(default_factory=dict)
    failure: Failure | None = None
    trace: Trace | None = None


def run_step(
    model: nn.Module, step: Step, state: State, *contexts: AbstractContextManager[object], probe: bool = False
) -> Run:
    """An exception from the step becomes the run's `failure`. A step that breaks the contract raises."""
    state.rewind()
    run, complaint = Run(), None
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code hides its checkpoints
        stack.enter_context(torch.enable_grad())
        for context in runaways_stopped(), *contexts:
            stack.enter_context(context)
        try:
            with ExitStack() as measuring:
                trace = _start_probe(model, measuring) if probe else None
                loss = step()
                if (complaint := _complaint(loss)) is None:
                    run.loss, run.connected = loss.detach(), loss.requires_grad
                    if not probe:
                        run.buffers_after_forward = buffers_of(model)
                        run.attributes_after_forward = attributes_of(model)
                    backward_ran = any(parameter.grad is not None for parameter in model.parameters())
                    state.include_leaves(loss)
                    if run.connected:
                        loss.backward()
                del loss
            run.trace = trace
        except UnsupportedTorch:
            raise
        except Exception as error:
            run.failure = _describe(error, in_backward=run.loss is not None)
            if run.failure.in_backward and backward_ran and "a second time" in str(error):
                complaint = ValueError("step() has called backward itself. Let it only return the loss.")
            traceback.clear_frames(error.__traceback__)
    if complaint is not None:
        raise complaint
    run.gradients, run.buffers = gradients_of(model), buffers_of(model)
    run.attributes = attributes_of(model)
    run.loss = None if run.loss is None else run.loss.cpu()
    return run


def _start_probe(model: nn.Module, stack: ExitStack) -> Trace | None:
    """None on a device that the probe cannot read, or inside another profiler."""
    try:
        return stack.enter_context(track_memory(model, max_operations=10**7))
    except (ValueError, RuntimeError):
        return None


def _complaint(loss: object) -> Exception | None:
    if not isinstance(loss, Tensor):
        return TypeError(
            f"step() must return the loss as a tensor, but it returned {type(loss).__name__}. "
            "End it with `return loss`, without .item() or .backward()."
        )
    if loss.numel() != 1:
        return ValueError(
            f"step() returned a tensor of shape {list(loss.shape)}. Reduce it, as with .mean()."
        )
    return None


def _describe(error: Exception, in_backward: bool) -> Failure:
    text = str(error)
    full = isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in text
        for words in ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    )
    summary = f"{type(error).__name__}: {shorten(text, 140)}"
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    refused = (
        isinstance(error, ValueError) and innermost.f_globals.get("__name__") == "torch.utils.checkpoint"
    )
    return Failure(summary, raising_line(error), in_backward, full, isinstance(error, Runaway), refused)
