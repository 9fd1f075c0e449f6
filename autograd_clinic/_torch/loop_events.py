"""Tells `watch` of backward passes and new hooks, and lets it step out of PyTorch's way."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from . import UnsupportedTorch


class Backward(NamedTuple):
    """One call of `backward`, or of `autograd.grad` if `fills_grad` is False."""

    roots: list[Tensor]
    retains: bool
    creates: bool
    fills_grad: bool


@contextmanager
def _replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


def around_backward(around: Callable[[Backward, Callable[[], Any]], Any]) -> Any:
    """A context in which every backward pass becomes `around(backward, run)`."""

    def wrapper(engine: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [root for root in roots if isinstance(root, Tensor)]
        backward = Backward(tensors, bool(args[1]), bool(args[2]), kwargs["accumulate_grad"])
        return around(backward, lambda: engine(roots, *args, **kwargs))

    return _replaced(torch.autograd, "_engine_run_backward", wrapper)


@contextmanager
def around_zero_grad(context: Callable[[], Any]) -> Iterator[None]:
    """Clearing gradients touches every parameter several times, and makes nothing worth watching."""

    def wrapper(zero_grad: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return zero_grad(*args, **kwargs)

    with _replaced(torch.optim.Optimizer, "zero_grad", wrapper), _replaced(nn.Module, "zero_grad", wrapper):
        yield


def on_new_hook(notify: Callable[[RemovableHandle], None]) -> Any:
    """A context in which `notify` gets the handle of every hook that is registered."""

    def wrapper(initialize: Any, handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        initialize(handle, *args, **kwargs)
        notify(handle)

    return _replaced(RemovableHandle, "__init__", wrapper)


def leave(mode: TorchFunctionMode) -> bool:
    """Takes a mode off this thread's stack, wherever it stands. True if it was there."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)
    return mode in stack


def enter(mode: TorchFunctionMode) -> None:
    torch.overrides._push_mode(mode)


def is_innermost(mode: TorchFunctionMode) -> bool:
    return torch.overrides._get_current_function_mode() is mode


def keeping_fast_paths(mode: TorchFunctionMode) -> Any:
    """A context in which attention layers overlook `mode`. They would give up their fused kernels for it."""

    def wrapper(has_torch_function: Any, values: Any) -> bool:
        if torch.compiler.is_compiling() or not is_innermost(mode):
            return has_torch_function(values)
        with torch.overrides._pop_mode_temporarily():
            return has_torch_function(values)

    return _replaced(torch.overrides, "has_torch_function", wrapper)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def outermost_module_call() -> object:
    """An object that stays the same until the outermost running module returns. A new one if none runs."""
    calls = [frame for frame in _frames() if frame.f_code is nn.Module._wrapped_call_impl.__code__]
    return calls[-1].f_locals.setdefault("watched call", object()) if calls else object()


def cut_off_checkpoint() -> FrameType | None:
    """The frame of the running reentrant checkpoint, if none of its inputs needs a gradient."""
    calls = [frame for frame in _frames() if frame.f_code is CheckpointFunction.forward.__code__]
    return calls[-1] if calls and not any(calls[-1].f_locals["ctx"].needs_input_grad) else None


def hooks_of(module: nn.Module) -> list[Any]:
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]
    tables += [parameter._backward_hooks or {} for parameter in module.parameters(recurse=False)]
    return [hook for table in tables for hook in table.values()]


def clock() -> int:
    """The number that the next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def birth(node: Any) -> int:
    return node._sequence_nr()


def output_shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def complaints(node: Any) -> Iterator[tuple[str, Tensor | None]]:
    """The errors that a node would raise on reading its saved tensors, each with its tensor, if any."""
    for slot in _slots(node.__class__):
        records: Any = ()
        try:
            records = getattr(node, "_raw" + slot)
            records = records if isinstance(records, tuple | list) else [records]
            if all(record is None or record.unpack_hook is None for record in records):  # rerun no checkpoint
                getattr(node, slot if hasattr(node.__class__, slot) else "saved_tensors")
        except RuntimeError as error:
            tensors = [record.data for record in records if record is not None]
            tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
            changed = [tensor for tensor in tensors if f"is at version {tensor._version};" in str(error)]
            yield str(error), next(iter(changed or tensors), None)


@functools.cache
def check() -> None:
    """Runs a tiny backward pass whose events are known."""
    seen: list[Any] = []

    def around(backward: Backward, run: Callable[[], Any]) -> Any:
        seen.append(backward[1:])
        return run()

    try:
        with torch.inference_mode(False), torch.enable_grad(), around_backward(around):
            start = clock()
            y = torch.ones((), device="cpu", requires_grad=True).sin()
            y.backward(retain_graph=True)
            seen += [start <= birth(y.grad_fn) < clock(), list(complaints(y.grad_fn))]
            seen += [leave(TorchFunctionMode()), is_innermost(TorchFunctionMode())]
            outermost_module_call()
            output_shape(y.grad_fn, 0)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise UnsupportedTorch(f"backward passes cannot be observed ({error})") from error
    if seen != [(True, False, True), True, [], False, False]:
        raise UnsupportedTorch("backward passes cannot be observed")
