"""Puts a checkpoint around a block's `forward`, and takes it off again. The module tree does not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .careful import careful_checkpoint


class Recipe(NamedTuple):
    """How to checkpoint one block. `careful` is for blocks with side effects."""

    careful: bool = False
    overwritten: tuple[int | str, ...] = ()


class Checkpointed:
    """Stands in for a block's `forward`. Unlike a closure, it can be copied and pickled with it."""

    def __init__(self, block: nn.Module, recipe: Recipe) -> None:
        self.block, self.recipe = block, recipe
        self.replaced = vars(block).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or MethodType(type(self.block).forward, self.block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__wrapped__, args, kwargs)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.recipe.careful:
            return careful_checkpoint(self.block, forward, self.recipe.overwritten, **options)(
                *args, **kwargs
            )
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    def attach(self) -> None:
        vars(self.block)["forward"] = self

    def detach(self) -> None:
        if vars(self.block).get("forward") is self:
            del vars(self.block)["forward"]
            if self.replaced is not None:
                vars(self.block)["forward"] = self.replaced


def detach_all(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(wrapper := vars(module).get("forward"), Checkpointed):
            wrapper.detach()


@contextmanager
def attached(wrappers: list[Checkpointed]) -> Iterator[None]:
    try:
        for wrapper in wrappers:
            wrapper.attach()
        yield
    finally:
        for wrapper in wrappers:
            wrapper.detach()
