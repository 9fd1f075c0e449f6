"""Tells the recording which module and line are running, and whose tensors lie at which address."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from .._torch.profiler import Recording, is_innermost
from .._torch.storages import storages
from ..observe.source import Line, running_line
from .trace import GRADIENTS, OPTIMIZER_STATE, PARAMETERS

_BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# In eval mode these take a fused path, but only while no function mode is watching.
_HAVE_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Enter(NamedTuple):
    module: str
    line: Line | None


class Leave(NamedTuple):
    pass


class Backward(NamedTuple):
    create_graph: bool


class Owned(NamedTuple):
    """The storage at this address is a parameter, a gradient or optimizer state."""

    device: torch.device
    address: int
    size: int
    category: str
    module: str | None


class Existing(NamedTuple):
    owned: Owned


class Released(NamedTuple):
    owned: Owned


class Annotator(TorchFunctionMode):
    """Watches a block through hooks and writes notes. It keeps no tensor alive and changes no call."""

    def __init__(
        self,
        recording: Recording,
        model: nn.Module | None,
        optimizer: Optimizer | None,
        synchronize: Callable[[], None],
        max_operations: int,
    ) -> None:
        super().__init__()
        self.note, self.synchronize, self.max_operations = recording.note, synchronize, max_operations
        self.skip_operations = recording.skip_operations
        self.optimizer = optimizer
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self.owners: dict[int, str] = {}  # id of a parameter -> name of its module
        self.line: Line | None = None
        self.operations = 0
        self.aside_for: nn.Module | Optimizer | None = None
        self.thread = threading.get_ident()
        if model is not None:
            self._learn_names(model, prefix="")

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for storage, owned in self._owned(self._known_tensors()):
                self.note(Existing(owned))
                # The CPU allocator does not report the release of memory that is older than the profile.
                undo.callback(weakref.finalize(storage, self.note, Released(owned)).detach)
            storage = None  # type: ignore[assignment]
            undo.enter_context(register_module_forward_pre_hook(self._enter))
            undo.enter_context(register_module_forward_hook(self._leave, always_call=True))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_step))
            undo.enter_context(self)
            undo.callback(self._come_back)
            yield
        self._note_owners(self._known_tensors())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") == "__get__":  # as in x.shape
            return func(*args, **kwargs)
        self.operations += 1
        if self.operations > self.max_operations:
            raise RuntimeError(
                f"track_memory stopped after {self.max_operations:,} tensor operations, because its record "
                "grows with each one. Measure a few steps, which show the same peak, or raise max_operations."
            )
        self._note_line()
        if func not in _BACKWARD_CALLS:
            return func(*args, **kwargs)
        self.synchronize()
        self.note(Backward(bool(kwargs.get("create_graph"))))
        result = func(*args, **kwargs)
        self.synchronize()
        self.note(Backward(False))
        if kwargs.get("create_graph"):  # otherwise the gradients are simply what backward leaves behind
            self._note_owners(self._known_tensors())
        return result

    def _enter(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module not in self.names:
            self._learn_names(module, prefix=type(module).__name__)
        self.line = running_line()
        self.note(Enter(self.names[module], self.line))
        if isinstance(self.aside_for, Optimizer):  # its step ended in an exception that the block caught
            self._come_back()
        if isinstance(module, _HAVE_FAST_PATHS) and not module.training:
            self._step_aside(module)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.note(Leave())
        if module is self.aside_for:
            self._come_back()

    def _before_step(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if torch.compiler.is_compiling():
            return
        self.synchronize()
        self._note_owners(self._optimizer_tensors(optimizer))
        # A stock step is thousands of small operations that all belong to the one line that calls it.
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if type(optimizer).__module__.startswith("torch.optim.") and not has_closure:
            self._note_line()
            if self._step_aside(optimizer):
                self.skip_operations()

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.synchronize()
        self._note_owners(self._optimizer_tensors(optimizer))
        if optimizer is self.aside_for:
            self._come_back()

    def _step_aside(self, runner: nn.Module | Optimizer) -> bool:
        """Stop watching tensor operations while `runner` runs. False where that cannot be done."""
        if threading.get_ident() != self.thread or not is_innermost(self):
            return False
        self.aside_for = runner
        self.__exit__(None, None, None)
        return True

    def _come_back(self) -> None:
        if self.aside_for is not None and threading.get_ident() == self.thread:
            self.aside_for = None
            self.__enter__()

    def _note_line(self) -> None:
        if (line := running_line()) != self.line and line is not None:
            self.line = line
            self.note(line)

    def _learn_names(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            name = self.names.setdefault(module, name or type(root).__name__)
            self.owners.update({id(parameter): name for parameter in module.parameters(recurse=False)})

    def _known_tensors(self) -> Iterator[tuple[object, str, str | None]]:
        for module, name in list(self.names.items()):
            yield list(module.buffers(recurse=False)), PARAMETERS, name
            for parameter in module.parameters(recurse=False):
                yield parameter, PARAMETERS, name
                yield parameter.grad if parameter.is_leaf else None, GRADIENTS, name
        if self.optimizer is not None:
            yield from self._optimizer_tensors(self.optimizer)

    def _optimizer_tensors(self, optimizer: Optimizer) -> Iterator[tuple[object, str, str | None]]:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name = self.owners.get(id(parameter), type(optimizer).__name__)
                yield parameter, PARAMETERS, name
                yield parameter.grad, GRADIENTS, name
                yield optimizer.state.get(parameter), OPTIMIZER_STATE, name

    @staticmethod
    def _owned(
        tensors: Iterable[tuple[object, str, str | None]],
    ) -> Iterator[tuple[torch.UntypedStorage, Owned]]:
        """Each storage once, however many tied weights or views share it."""
        seen = set()
        for value, category, module in tensors:
            for storage in storages(value):
                if storage.nbytes() and (key := (storage.device, storage.data_ptr())) not in seen:
                    seen.add(key)
                    yield storage, Owned(*key, storage.nbytes(), category, module)

    def _note_owners(self, tensors: Iterable[tuple[object, str, str | None]]) -> None:
        self.note([owned for _, owned in self._owned(tensors)])
