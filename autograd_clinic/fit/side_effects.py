"""A checkpoint for blocks with side effects. A plan prints this file, so it needs only PyTorch."""

import copy
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def copy_of(value: Any, clone: bool = False, depth: int = 6) -> Any:
    """A copy that later changes to a list or a cache do not reach. Tensors are shared unless `clone`."""
    if isinstance(value, torch.Tensor):
        return value.clone() if clone else value
    if type(value) in (list, tuple) and depth:
        return type(value)(copy_of(item, clone, depth - 1) for item in value)
    if type(value) is dict and depth:
        return {key: copy_of(item, clone, depth - 1) for key, item in value.items()}
    if hasattr(value, "__dict__") and not callable(value) and depth:
        twin = copy.copy(value)
        vars(twin).update(copy_of(vars(value), clone, depth - 1) if twin is not value else {})
        return twin
    return value


def checkpoint_with_side_effects(
    block: torch.nn.Module, forward: Any, overwritten: Any = (), **options: Any
) -> Any:
    """The replay gets spare copies of the block's buffers, and its arguments as they first were.

    `overwritten` holds the positions or names of the arguments that are changed in place.
    """

    def copies(args: Any, kwargs: Any) -> Any:
        positional = [copy_of(value, index in overwritten) for index, value in enumerate(args)]
        return positional, {key: copy_of(value, key in overwritten) for key, value in kwargs.items()}

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler keeps side effects out of its replays by itself
            return checkpoint(lambda *args: forward(*args, **kwargs), *args, use_reentrant=False)
        first = [(args, kwargs)]
        kept_args, kept_kwargs = copies(args, kwargs)
        buffers = [
            (m, name, b.clone()) for m in block.modules() for name, b in m.named_buffers(recurse=False)
        ]

        def run(weight: Any, *kept_args: Any) -> Any:
            if first:
                args, kwargs = first.pop()
                return forward(*args, **kwargs)
            real = [(module, name, getattr(module, name)) for module, name, _ in buffers]
            try:
                for module, name, buffer in buffers:
                    setattr(module, name, buffer.clone())
                args, kwargs = copies(kept_args, kept_kwargs)
                return forward(*args, **kwargs)
            finally:
                for module, name, buffer in real:
                    setattr(module, name, buffer)

        # The weight tells checkpoint which device's random state to keep.
        return checkpoint(run, next(block.parameters(), None), *kept_args, use_reentrant=False, **options)

    return call
