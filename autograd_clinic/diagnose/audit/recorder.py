"""Writes down the operations and module calls of each pass, as they happen."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..._torch.checkpoints import in_backward, unobserved, version_of
from ...observe.source import own_line
from .passes import Fingerprint, Named, Operation, Pass, leaves, random_states

_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These compute nothing, and a replay may make more or fewer of them than its forward pass did.
_BOOKKEEPING = {
    *("__get__", "__set__", "__len__", "__hash__", "__repr__", "__format__", "_set_grad_enabled"),
    *("detach", "requires_grad_", "retain_grad", "register_hook"),
    *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "data_ptr"),
}
_PLAIN = (bool, int, float, complex, str, torch.dtype, type(None))


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.passes: list[_Mode] = []
        self.modules: list[str] = []


class Recorder:
    def __init__(self, model: nn.Module) -> None:
        self.module_names = {module: name or "model" for name, module in model.named_modules()}
        self.parameter_names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
        self.strays: dict[str, None] = {}  # modules that ran during backward, in no known replay
        self.running = _Stacks()

    @contextmanager
    def listening(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    @property
    def module(self) -> str | None:
        return self.running.modules[-1] if self.running.modules else None

    def _enter(self, module: nn.Module, args: object) -> None:
        name = self.module_names.get(module, type(module).__name__)
        self.running.modules.append(name)
        if self.running.passes:
            self.running.passes[-1].record.modules.append((name, module.training))
        elif in_backward() and torch.is_grad_enabled():
            self.strays[name] = None

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        del self.running.modules[-1:]
        with unobserved():
            self.dtypes.update(leaf.dtype for leaf in leaves(output) if isinstance(leaf, Tensor))

    @contextmanager
    def recording(
        self, record: Pass, *, only_with_grad: bool = False, note_random: bool = False
    ) -> Iterator[None]:
        record.random_before = random_states()
        self.running.passes.append(mode := _Mode(self, record, only_with_grad, note_random))
        try:
            with mode:
                yield
            record.finished = True
        finally:
            self.running.passes.remove(mode)
            record.random_after = random_states()


class _Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, record: Pass, only_with_grad: bool, note_random: bool) -> None:
        super().__init__()
        self.recorder, self.record, self.only_with_grad = recorder, record, only_with_grad
        self.note_random = note_random
        self.made: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        passes = self.recorder.running.passes
        if func in _AUTOGRAD:
            self.record.differentiated = True
        if (
            func in _AUTOGRAD
            or name in _BOOKKEEPING
            or not (passes and passes[-1] is self)  # a segment within this one keeps its own record
            or (self.only_with_grad and not torch.is_grad_enabled())
            or sys._getframe(1).f_globals.get("__name__") in ("torch.utils.checkpoint", "torch.random")
        ):
            return func(*args, **kwargs)
        given = list(leaves((args, kwargs)))
        with unobserved():
            inputs = [self._describe(value) for value in given]
        own_generator = any(isinstance(value, torch.Generator) for value in given)
        operation = Operation(name, own_line(), self.recorder.module, inputs, own_generator)
        self.record.operations.append(operation)
        before = self.note_random and random_states()
        result = func(*args, **kwargs)
        operation.random = self.note_random and before != random_states()
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        with unobserved():
            operation.outputs = [] if "empty" in name else [Fingerprint(tensor) for tensor in tensors]
            self.recorder.dtypes.update(tensor.dtype for tensor in tensors)
        new = [tensor for tensor in tensors if not any(tensor is value for value in given)]
        self.made.update(map(id, new))
        self.record.made += [(ref(tensor), operation.line) for tensor in new]
        return result

    def _describe(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value if isinstance(value, _PLAIN) else type(value).__name__
        if name := self.recorder.parameter_names.get(id(value)):
            if value.requires_grad:
                self.record.parameters[name] = None
            return Named(name, version_of(value))
        return "a tensor made in the segment" if id(value) in self.made else Fingerprint(value)
