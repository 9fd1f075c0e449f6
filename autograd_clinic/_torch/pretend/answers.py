"""What a program asks or tells `torch.cuda`, and the Python parts of PyTorch that look for a GPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ..._interrupts import contextmanager
from ..calls import wrapped
from .state import REAL_WEIGHTS, CannotPredict, State, current, is_user_asking

_FOR_USERS: dict[str, Callable[[State], Any]] = {
    "is_available": lambda state: True,
    "device_count": lambda state: 1,
    "current_device": lambda state: 0,
    "get_device_capability": lambda state: state.machine.capability,
    "is_bf16_supported": lambda state: state.machine.capability >= (8, 0),
}
_FOR_ALL: dict[str, Callable[[State], Any]] = {
    "empty_cache": lambda state: state.ledger.allocator.empty_cache(),
    "memory_allocated": lambda state: state.ledger.allocator.allocated,
    "memory_reserved": lambda state: state.ledger.allocator.reserved,
    "max_memory_allocated": lambda state: state.ledger.allocator.allocated_peak,
    "max_memory_reserved": lambda state: state.ledger.allocator.reserved_peak,
    **dict.fromkeys(["synchronize", "set_device", "reset_peak_memory_stats"], lambda state: None),
}


def require_no_real_weights(weights: Iterable[Tensor]) -> None:
    if any(not weight.is_meta and not nn.parameter.is_lazy(weight) for weight in weights):
        raise CannotPredict(REAL_WEIGHTS)


def _answer(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if (state := current()) and (name in _FOR_ALL or is_user_asking()):
        return (_FOR_ALL.get(name) or _FOR_USERS[name])(state)
    return original(*args, **kwargs)


def _convert(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`.to` changes a module in place, and this one may be older than the prediction."""
    if state := current():
        require_no_real_weights(module.parameters())
        real = {name: one for name, one in module._buffers.items() if one is not None and not one.is_meta}
        if real:
            state.repairs.callback(module._buffers.update, real)
    return original(module, *args, **kwargs)


def _with_meta(original: Any) -> list[str]:
    return [*original(), "meta"] if current() else original()


def _make_scaler(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    if current():
        scaler._enabled = False  # it adds a few numbers, and unscales in place


@contextmanager
def cuda_answers() -> Iterator[None]:
    with ExitStack() as undo:
        for name in (*_FOR_USERS, *_FOR_ALL):
            undo.enter_context(wrapped(torch.cuda, name, partial(_answer, name)))
        undo.enter_context(wrapped(nn.Module, "_apply", _convert))
        undo.enter_context(wrapped(torch.amp.GradScaler, "__init__", _make_scaler))
        optimizers = import_module("torch.optim.optimizer")
        undo.enter_context(wrapped(optimizers, "_get_fused_kernels_supported_devices", _with_meta))
        yield
