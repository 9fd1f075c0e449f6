"""Notes what a function does on its way to a gradient, and changes none of it."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ..._torch.checkpoints import Call, in_backward, intercepted, replaced, unobserved
from ...observe.source import Line, own_line
from .samples import Samples, tensors_in

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward)
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"}
_PRODUCTS = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}


class Loss(NamedTuple):
    """A call of one of PyTorch's loss functions. `divisor` is what a mean divides by."""

    line: Line | None
    name: str
    reduction: str
    divisor: float
    counted: str


class Scaling(NamedTuple):
    """The loss was multiplied by a constant."""

    line: Line | None
    factor: float


class Backward(NamedTuple):
    line: Line | None
    scalings: list[Scaling]  # since the backward call before it
    random_state: bytes


class Edit(NamedTuple):
    """Something other than backward changed gradients or weights, after this many backward calls."""

    line: Line | None
    kind: str  # "cleared", "clipped", "rewritten" or "stepped"
    after: int


class Norm(NamedTuple):
    """A layer normalised `size` samples by their own statistics."""

    line: Line | None
    module: nn.Module | None
    size: int


@dataclass
class Record:
    samples: Samples = field(default_factory=Samples)
    backwards: list[Backward] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)
    modes: dict[str, tuple[bool, Line | None]] = field(default_factory=dict)  # of each module that ran
    untracked: dict[str, Line | None] = field(default_factory=dict)  # modules that ran under no_grad
    detached: list[Line | None] = field(default_factory=list)
    checkpoints: list[tuple[Line | None, bool]] = field(default_factory=list)  # and if it cuts the graph
    scaler: Scaling | None = None
    own_generator: bool = False


class Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, protect: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.protect = protect  # sets aside the .grad of whatever lies behind a loss
        self.record = Record()
        self.names = {module: name or "model" for name, module in model.named_modules()}
        self.parameters = list(model.parameters())
        self.running: list[nn.Module] = []
        self.inputs: object = None
        self.scalings: list[Scaling] = []
        self.gradients: set[int] = set()  # the addresses of what backward has left in .grad
        self.borrowed: dict[object, Callable[[], object]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        scale = GradScaler.scale

        def noted_scale(scaler: GradScaler, outputs: Any) -> Any:
            self.borrow(scaler, vars(scaler), copy.deepcopy)
            if scaler.is_enabled():
                self.record.scaler = Scaling(own_line(), scaler.get_scale())
            return scale(scaler, outputs)

        with ExitStack() as undo:
            undo.callback(lambda: [give_back() for give_back in self.borrowed.values()])
            undo.enter_context(register_module_forward_pre_hook(self.enter))
            undo.enter_context(register_module_forward_hook(self.leave, always_call=True))
            undo.enter_context(register_optimizer_step_pre_hook(self.before_step))
            undo.enter_context(replaced(GradScaler, "scale", noted_scale))
            undo.enter_context(intercepted(self.checkpoint))
            undo.enter_context(self)
            yield

    def borrow(self, owner: object, state: dict[Any, Any], duplicate: Callable[[Any], Any]) -> None:
        """Let an optimizer or a scaler work on a copy of its state until the run ends."""
        if owner not in self.borrowed:
            self.borrowed[owner] = partial(_refill, state, dict(state))
            with unobserved():
                state.update({key: duplicate(value) for key, value in state.items()})

    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        self.borrow(optimizer, optimizer.state, copy.deepcopy)
        self.record.edits.append(Edit(own_line(), "stepped", len(self.record.backwards)))

    def checkpoint(self, call: Call) -> "_Unheard":
        linked = any(isinstance(value, Tensor) and value.requires_grad for value in call.args)
        self.record.checkpoints.append((own_line(), call.reentrant and not linked))
        return _Unheard()

    def enter(self, module: nn.Module, args: object) -> None:
        if (name := self.names.get(module)) is not None:
            self.running.append(module)
            if len(self.running) == 1 or not tensors_in(self.inputs):  # keyword arguments reach no hook
                self.inputs = args
            if torch.is_grad_enabled():
                self.record.modes.setdefault(name, (module.training, own_line()))
            else:
                self.record.untracked.setdefault(name, own_line())

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if self.running and self.running[-1] is module:
            self.running.pop()
            if not self.running:
                with unobserved():
                    self.record.samples.add(module, self.inputs, output, own_line(), in_backward())
                self.inputs = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        if func in _BACKWARD_CALLS:
            return self.backward(func, args, kwargs)
        with unobserved():
            touched = self.gradients_written(func, name, args)
            before = [_fingerprint(parameter.grad) for parameter in touched]
        result = func(*args, **kwargs)
        with unobserved():
            if touched:
                self.note_edit(touched, before)
            self.record.dtypes.update(tensor.dtype for tensor in tensors_in(result))
            self.record.own_generator |= kwargs.get("generator") is not None and bool(self.running)
            if args and isinstance(args[0], Tensor):
                self.note_call(func, name, args, kwargs, result)
        return result

    def backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        with unobserved():
            seed = torch.get_rng_state().numpy().tobytes()
            if torch.cuda.is_initialized():
                seed += torch.cuda.get_rng_state().numpy().tobytes()
        self.record.backwards.append(Backward(own_line(), self.scalings, seed))
        self.scalings = []
        for loss in tensors_in(args[:1]):
            self.protect(loss)
        result = func(*args, **kwargs)
        self.gradients = {_address(p.grad) for p in self.parameters if p.grad is not None}
        return result

    def gradients_written(self, func: Any, name: str, args: Any) -> list[nn.Parameter]:
        if not self.gradients or not args:
            return []
        if name == "__set__":
            return [parameter for parameter in self.parameters if parameter is args[0]]
        if not (name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))):
            return []
        written = {_address(tensor) for tensor in tensors_in(args[0])} & self.gradients
        return [p for p in self.parameters if written and p.grad is not None and _address(p.grad) in written]

    def note_edit(self, touched: list[nn.Parameter], before: list[float]) -> None:
        now = [_fingerprint(parameter.grad) for parameter in touched]
        self.gradients |= {_address(p.grad) for p in touched if p.grad is not None}
        if now != before:
            kind = "clipped" if _is_clipping() else "rewritten" if any(now) else "cleared"
            if (edit := Edit(own_line(), kind, len(self.record.backwards))) not in self.record.edits[-3:]:
                self.record.edits.append(edit)

    def note_call(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        first = args[0]
        if name == "batch_norm" and _arguments(func, args, kwargs).get("training"):
            self.record.norms.append(Norm(own_line(), next(reversed(self.running), None), len(first)))
        if not first.requires_grad:
            return
        if name == "detach" and first.dim() and first.grad_fn is not None:
            self.record.detached.append(own_line())
        elif name in _DIVISIONS | _PRODUCTS and first.numel() == 1 and len(args) > 1:
            other = args[1]
            constant = isinstance(other, Tensor) and other.numel() == 1 and not other.requires_grad
            if (isinstance(other, int | float) or (constant and not other.is_complex())) and other:
                factor = 1 / float(other) if name in _DIVISIONS else float(other)
                self.scalings.append(Scaling(own_line(), factor))
        elif getattr(func, "__module__", "") == "torch.nn.functional":
            given = _arguments(func, args, kwargs)
            if "reduction" in given:
                self.record.losses.append(Loss(own_line(), name, given["reduction"], *_count(first, given)))


class _Unheard:
    """Lets a checkpoint run as it is."""

    forward = replay = ExitStack

    def returned(self, output: object) -> None:
        pass


def _refill(state: dict[Any, Any], items: dict[Any, Any]) -> None:
    state.clear()
    state.update(items)


def _arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        bound = inspect.signature(func).bind(*args, **kwargs)
    except (TypeError, ValueError):  # a built-in
        return {}
    bound.apply_defaults()
    return bound.arguments


def _count(prediction: Tensor, given: dict[str, Any]) -> tuple[float, str]:
    target = given.get("target")
    if "ignore_index" not in given or target is None or target.is_floating_point():
        return prediction.numel(), "values"
    kept = target[target != given["ignore_index"]]
    if given.get("weight") is not None:
        return float(given["weight"][kept.long()].sum()), "class weights"
    return len(kept), "targets" if len(kept) == target.numel() else "targets that are not ignored"


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)


def _fingerprint(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else float(gradient.abs().sum())


def _is_clipping() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != nn.utils.clip_grad_norm_.__module__:
        frame = frame.f_back
    return frame is not None
