"""Learns how each block is called, from a forward pass that keeps nothing for backward."""

import inspect
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._torch.checkpoints import Call, intercepted, version_of
from .._torch.storages import storages
from .wrapping import Recipe

ALREADY = "already checkpointed"
_SIMPLE = bool | int | float | str | None
_RESERVED = set(inspect.signature(checkpoint).parameters) | {"preserve_rng_state"}


@dataclass
class Facts:
    """What one block did."""

    work: int = 0  # an estimate of its multiplications
    saves: bool = False
    careful: bool = False
    obstacle: str = ""  # why it must not be checkpointed
    overwritten: dict[int | str, int] = field(default_factory=dict)  # argument -> bytes
    # For each call, bytes of its arguments that only checkpoints keep: its own, and those that it is the
    # first of several blocks to receive, such as a mask.
    spare_inputs: list[tuple[int, int]] = field(default_factory=list)
    has_cache: bool = False

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.careful or bool(self.overwritten), tuple(self.overwritten))


def survey(blocks: dict[str, nn.Module], step: Callable[[], Tensor]) -> dict[str, Facts]:
    surveyor = _Surveyor(blocks)
    with ExitStack() as undo:
        for name, block in blocks.items():
            undo.enter_context(
                block.register_forward_pre_hook(partial(surveyor.enter, name), with_kwargs=True)
            )
            undo.enter_context(block.register_forward_hook(surveyor.leave, prepend=True))
        for layer in {layer for block in blocks.values() for layer in block.modules()}:
            undo.enter_context(layer.register_forward_hook(surveyor.count_work, prepend=True))
        undo.enter_context(intercepted(surveyor.checkpoint))
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(surveyor.drop, lambda zeros: zeros()))
        _check_loss(step())
    surveyor.finish()
    return surveyor.facts


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"step() must return the loss as a tensor of one value, but it returned {found}. "
            "End it with `return loss`, without .item() or .backward()."
        )
    if not loss.requires_grad:
        raise ValueError(
            "The loss does not require grad. Look for no_grad, detach() or a wholly frozen model."
        )


class _Surveyor:
    def __init__(self, blocks: dict[str, nn.Module]) -> None:
        self.facts = {name: Facts() for name in blocks}
        self.running: list[tuple[Facts, object, list[Tensor]]] = []
        self.calls: list[tuple[Facts, list[tuple[int | str, Tensor, int, bool]]]] = []
        self.saved: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.checkpoints = 0

    def enter(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        facts, arguments = self.facts[name], {**dict(enumerate(args)), **kwargs}
        if self.checkpoints or self.running:
            facts.obstacle = ALREADY if self.checkpoints else "called inside another block"
        self.running.append((facts, _python_state(block), [buffer.clone() for buffer in block.buffers()]))
        if torch.is_grad_enabled():
            inputs = [(key, tensor) for key, value in arguments.items() for tensor in _tensors(value)]
            self.calls.append((facts, [(k, t.detach(), version_of(t), t is arguments[k]) for k, t in inputs]))
            facts.has_cache |= any(hasattr(value, "get_seq_length") for value in arguments.values())
            facts.careful |= (
                not all(map(_is_constant, arguments.values()))
                or not any(isinstance(value, Tensor) for value in args)
                or bool(_RESERVED & kwargs.keys())
                or any(getattr(layer, "track_running_stats", False) for layer in block.modules())
            )

    def leave(self, block: nn.Module, args: Any, output: Any) -> None:
        facts, state, buffers = self.running.pop()
        now = list(block.buffers())
        facts.careful |= len(now) != len(buffers) or not all(map(_equal, buffers, now))
        if state != _python_state(block):
            facts.obstacle = facts.obstacle or "changes Python state, which a replay would change again"

    def count_work(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self.running and not isinstance(layer, nn.Embedding) and (outputs := _tensors(output)):
            weights = [weight for weight in layer.parameters(recurse=False) if weight.dim() > 1]
            width = outputs[0].shape[-1] if outputs[0].dim() else 1
            for weight in weights:
                fan_in = weight.numel() // max(1, width if weight.dim() == 2 else len(weight))
                self.running[-1][0].work += outputs[0].numel() * fan_in

    def drop(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A step that differentiates inside itself gets zeros back, which do for a survey."""
        self.saved.update({id(storage): storage for storage in storages(tensor)})
        if self.running:
            self.running[-1][0].saves = True
            self.running[-1][0].work += tensor.numel()
        if tensor.is_nested or tensor.layout != torch.strided:
            return tensor.detach().clone
        return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def checkpoint(self, call: Call) -> "_Surveyor":
        """With `forward`, `replay` and `returned`, follows the checkpoints that the step has already."""
        for facts, *_ in self.running:
            facts.obstacle = ALREADY
        return self

    @contextmanager
    def forward(self) -> Iterator[None]:
        self.checkpoints += 1
        try:
            yield
        finally:
            self.checkpoints -= 1

    replay = forward

    def returned(self, output: object) -> None:
        pass

    def finish(self) -> None:
        receivers = self.note_inputs()
        self.calls.clear()  # so an input that is still alive is kept by someone else
        for storage, size, calls in receivers:
            if storage() is None:
                facts, number, direct = calls[0]
                own, shared = facts.spare_inputs[number]
                alone = direct and len(calls) == 1
                facts.spare_inputs[number] = (own + size, shared) if alone else (own, shared + size)

    def note_inputs(self) -> list[tuple[Callable[[], object], int, list[tuple[Facts, int, bool]]]]:
        """Each input's storage that no operation saves, with its size and the calls that receive it."""
        unsaved: dict[int, Any] = {}
        for facts, inputs in self.calls:
            for key, tensor, version, direct in inputs:
                if version_of(tensor) != version:
                    facts.overwritten[key] = tensor.numel() * tensor.element_size()
                    continue
                for storage in storages(tensor):
                    if id(storage) not in self.saved:
                        entry = unsaved.setdefault(id(storage), (weakref.ref(storage), storage.nbytes(), []))
                        entry[2].append((facts, len(facts.spare_inputs), direct))
            facts.spare_inputs.append((0, 0))
        return list(unsaved.values())


def _tensors(value: object, depth: int = 6) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
    else:
        items = [] if callable(value) else list(getattr(value, "__dict__", {}).values())
    return [tensor for item in items for tensor in _tensors(item, depth - 1)] if depth else []


def _equal(before: Tensor, now: Tensor) -> bool:
    return before.layout != torch.strided or torch.equal(before, now)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, Tensor | _SIMPLE)


def _python_state(block: nn.Module) -> object:
    """What a checkpoint does not rewind: counters, lists, and generators other than PyTorch's global ones."""

    def summary(value: object) -> object:
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        return len(value) if isinstance(value, list) else repr(value) if isinstance(value, _SIMPLE) else None

    numpy: Any = np.random.get_state()
    attributes = [summary(value) for layer in block.modules() for value in vars(layer).values()]
    return random.getstate(), numpy[1].tobytes(), numpy[2], attributes
