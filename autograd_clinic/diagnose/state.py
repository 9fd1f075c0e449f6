"""Lets a step run several times from one state, and leaves the model as it was found."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..observe.reachable import reachable

Tensors = dict[str, Tensor | None]
_LARGEST_STATISTIC = 2**18  # values. It spares copies of a frozen model's weights.


class State:
    """Remembers parameters, gradients, buffers, module attributes (modes among them) and random generators.

    Copies live on the CPU, so they take no GPU memory.
    """

    def __init__(self, model: nn.Module, functions: tuple[Callable[..., object], ...]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._known: dict[int, object] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._undo += [
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        if torch.cuda.is_initialized():
            self._undo.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        self.include(model)
        for slot in reachable({str(index): function for index, function in enumerate(functions)}, {}):
            self._include_generator(slot.value)

    def _is_new(self, thing: object) -> bool:
        new = id(thing) not in self._known
        self._known[id(thing)] = thing
        return new

    def include(self, root: nn.Module, *_: object) -> None:
        if id(root) in self._known:
            return
        for module in filter(self._is_new, root.modules()):
            for value in vars(module), *vars(module).values():
                if type(value) in (list, set, deque) or isinstance(value, dict):
                    self._undo.append(
                        partial(_refill, value, list(value.items() if isinstance(value, dict) else value))
                    )
                self._include_generator(value)
            for value in *vars(module).values(), *module._parameters.values(), *module._buffers.values():
                if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and self._is_new(value):
                    self._undo.append(
                        partial(_rewrite, value, value.data, value.detach().to("cpu", copy=True))
                    )
                    if value.is_leaf:
                        self._undo.append(partial(value.requires_grad_, value.requires_grad))
                        self._set_gradient_aside(value)

    def include_leaves(self, loss: Tensor) -> None:
        """Protect the `.grad` of tensors outside any module, such as inputs, from a backward from `loss`."""
        waiting, seen = [loss.grad_fn], {None}
        while waiting:
            if (node := waiting.pop()) not in seen and node is not None:
                seen.add(node)  # type: ignore[arg-type]
                waiting += [before for before, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), Tensor) and self._is_new(leaf):
                    self._set_gradient_aside(leaf)

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        self._gradients.append((leaf, leaf.grad))
        leaf.grad = None

    def _include_generator(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Generator | np.random.RandomState) and self._is_new(value):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif kind is random.Random and self._is_new(value):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif issubclass(kind, np.random.Generator) and self._is_new(value):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))

    def rewind(self) -> None:
        """Go back to the remembered state, but with no gradients."""
        for leaf, _ in self._gradients:
            leaf.grad = None
        for undo in reversed(self._undo):
            undo()

    def restore(self) -> None:
        self.rewind()
        for leaf, gradient in self._gradients:
            leaf.grad = gradient


def _refill(container: Any, items: list[Any]) -> None:
    now = list(container.items() if isinstance(container, dict) else container)
    same = (
        (lambda a, b: a[0] == b[0] and a[1] is b[1]) if isinstance(container, dict) else (lambda a, b: a is b)
    )
    if len(now) != len(items) or not all(map(same, now, items)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _rewrite(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    """Writing through `.data` leaves the version alone, so a graph that the user already has stays valid."""
    if tensor.layout != torch.strided:
        return
    if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
        tensor.data = data
    if not torch.equal(data.cpu(), values):
        data.copy_(values)


@contextmanager
def preserved(model: nn.Module, *functions: Callable[..., object]) -> Iterator[State]:
    """Whatever happens inside, put the model back. Other modules are included as they are first called."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The first argument must be the model, an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("The model has lazy layers with no weights yet. Run one forward pass first.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model is on the meta device, where nothing is computed. Give it real weights.")
    if torch.is_inference_mode_enabled():
        raise RuntimeError("Gradients cannot be computed under torch.inference_mode(). Call this outside it.")
    state = State(model, functions)
    try:
        with register_module_forward_pre_hook(state.include):
            yield state
    finally:
        try:
            state.restore()
        except KeyboardInterrupt:
            state.restore()
            raise


def gradients_of(model: nn.Module) -> Tensors:
    """Copies on the CPU."""
    return {name: _copy(parameter.grad) for name, parameter in model.named_parameters()}


def buffers_of(model: nn.Module) -> Tensors:
    return {name: _copy(buffer) for name, buffer in model.named_buffers()}


def attributes_of(model: nn.Module) -> Tensors:
    """State that is not in buffers: modules' plain tensors and numbers, and small frozen parameters."""
    found: Tensors = {}
    for path, module in model.named_modules():
        for name, value in [*vars(module).items(), *module.named_parameters(recurse=False)]:
            if type(value) in (int, float) and abs(value) < 1e300:
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            fixed = type(value) in (Tensor, nn.Parameter) and not value.requires_grad
            if fixed and is_dense(value) and value.numel() <= _LARGEST_STATISTIC:
                found[f"{path}.{name}".removeprefix(".")] = _copy(value)
    return found


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().to("cpu", copy=True)
