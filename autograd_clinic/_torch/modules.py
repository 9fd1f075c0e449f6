"""What a module keeps in private tables, and what the stack says about running modules and checkpoints."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointFunction

FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_CALL_METHODS = ("forward", "__call__", "_wrapped_call_impl")
_SHARDED = {"FullyShardedDataParallel", "FSDPModule"}  # by name, since importing them is slow


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Its attributes, parameters, buffers and children."""
    return [vars(module), module._parameters, module._buffers, module._modules]


def calls_module(function: Any) -> bool:
    """Whether this is a module's bound `forward` or `__call__`."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    return isinstance(owner, nn.Module) and name in _CALL_METHODS


def hooks_of(module: nn.Module) -> list[Any]:
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]
    tables += [parameter._backward_hooks or {} for parameter in module.parameters(recurse=False)]
    return [hook for table in tables for hook in table.values()]


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages this module."""
    kind: type = type(module)
    return _is_sharded_class(kind)


@lru_cache(maxsize=1024)
def _is_sharded_class(kind: type) -> bool:
    return any(base.__name__ in _SHARDED for base in kind.__mro__)


def reshard(module: Any, abandon_step: bool = False) -> None:
    """Have FSDP2 put its own shards back into a module, so that its state and the module's tables agree."""
    if not hasattr(module, "reshard"):
        return
    state = module._get_fsdp_state()
    if abandon_step and not hasattr(module, "reset_iter_state"):  # torch 2.11
        state._state_ctx.iter_forward_root = None
        for part in filter(None, [state, getattr(state, "_fsdp_param_group", None)]):
            part._training_state = type(part._training_state).IDLE
    elif abandon_step and state._is_root:
        module.reset_iter_state()
    module.reshard()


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
