"""Finds trainable parameters that never get a gradient, and the operation that cuts them off."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch.loop_events import cut_off_checkpoint
from ...observe.source import Line, is_own
from ..report import Finding
from .sites import Site

_TO_PYTHON = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__array__"})
_TAKE_SHAPE = ("_like", "new_")
_TAKE_FIRST = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_FREEZE = "If they are not meant to learn, freeze them with `requires_grad_(False)`."


class Cut(NamedTuple):
    """An operation whose result depends on a parameter but has no graph."""

    line: Line | None
    kind: str


class Gradients:
    """After the first step, it follows the values that come from parameters still without a gradient.

    A set of parameters is an integer, with one bit for each.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters = list(model.named_parameters())
        self.waiting = dict(enumerate(parameter for _, parameter in self.parameters))
        self.chances: dict[int, int] = defaultdict(int)  # steps in which each was trainable
        self.handles: dict[int, RemovableHandle] = {}
        self.served: set[int] = set()
        self.tracing = False
        self.sources: WeakIdKeyDictionary = WeakIdKeyDictionary()  # tensor -> {cut or None: parameters}
        self.before_loss: dict[Cut, int] = defaultdict(int)
        self.to_python: dict[Cut, int] = defaultdict(int)
        self.last_use: dict[Line | None, int] = {}

    def before_backward(self, roots: list[Tensor]) -> None:
        for index, parameter in self.waiting.items():
            if index not in self.handles and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                self.handles[index] = parameter.register_hook(functools.partial(self._serve, index))
        for root in roots if self.tracing else ():
            for cut, parameters in self.sources.get(root, {}).items():
                if cut:
                    self.before_loss[cut] |= parameters

    def _serve(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.served.add(index)

    def assigned(self, parameter: Tensor) -> None:
        """The program has set `.grad` itself."""
        self.served.update(index for index, other in self.waiting.items() if other is parameter)

    def end_step(self, step: int) -> None:
        for index in self.served & self.waiting.keys():
            del self.waiting[index]
            if handle := self.handles.pop(index, None):
                handle.remove()
        trainable = [index for index in self.handles if self.waiting[index].requires_grad]
        for index in trainable:
            self.chances[index] += 1
        if self.tracing:
            self.sources = WeakIdKeyDictionary()
        self.tracing = bool(trainable) and step & (step - 1) == 0 and step.bit_length() % 2 == 1  # 1, 4, 16
        for index in trainable if self.tracing else ():
            self.sources[self.waiting[index]] = {None: 1 << index}

    def trace(self, name: str, args: Any, kwargs: Any, result: object, site: Site) -> None:
        if name == "grad" or name.startswith(_TAKE_SHAPE) or name.endswith(_TAKE_SHAPE):
            return
        sources: dict[Cut | None, int] = {}
        for tensor in _tensors(args[:1] if name in _TAKE_FIRST else [args, list(kwargs.values())]):
            for cut, parameters in self.sources.get(tensor, {}).items():
                sources[cut] = sources.get(cut, 0) | parameters
        if not sources:
            return
        whole = sources.get(None, 0)
        if name in _TO_PYTHON and torch.is_grad_enabled() and not isinstance(args[0], nn.Parameter):
            for cut, parameters in sources.items():
                if cut is None or cut.kind in ("detach", "data"):
                    self.to_python[Cut(site.line, name)] |= parameters
        for tensor in _tensors([args[0] if name == "__setitem__" else result]):
            if isinstance(tensor, nn.Parameter):
                continue
            if whole and tensor.grad_fn is None:
                cut = _cut(name, site)
                rest = {other: parameters for other, parameters in sources.items() if other}
                self.sources[tensor] = rest | {cut: rest.get(cut, 0) | whole}
            else:
                self.sources[tensor] = sources
                if whole:
                    self.last_use[site.line] = self.last_use.pop(site.line, 0) | whole

    def close(self) -> None:
        for handle in self.handles.values():
            handle.remove()
        self.sources = WeakIdKeyDictionary()

    def all_served(self) -> bool:
        return all(index in self.served or not p.requires_grad for index, p in self.waiting.items())

    def findings(self, least_steps: int) -> list[Finding]:
        """A cut on the way to the loss is proof at once. Other parameters may not have had their turn."""
        present = {id(parameter) for parameter in self.model.parameters()}
        groups: dict[tuple[Line | None, str, str], list[str]] = defaultdict(list)
        for index, parameter in self.waiting.items():
            if index in self.served or id(parameter) not in present or not parameter.requires_grad:
                continue
            proven = _first(self.before_loss, index)
            if proven or self.chances[index] >= least_steps:
                cause = _explain(proven) if proven else self._guess(index)
                groups[cause].append(self.parameters[index][0])
        return [
            Finding._at(
                line, "missing-gradient", f"{cause} {_effect(names)}", fix, names, "01_checkpoint_basics"
            )
            for (line, cause, fix), names in groups.items()
        ]

    def _guess(self, index: int) -> tuple[Line | None, str, str]:
        if cut := _first(self.to_python, index):
            cause = (
                f"`{_call(cut.kind)}` turns a result into plain numbers, which have no graph, and the result "
                "reaches the loss in no other way."
            )
            return cut.line, cause, f"Add the tensor itself to the loss. {_FREEZE}"
        if line := _first(dict(reversed(self.last_use.items())), index):
            cause = "The result of this line never reaches a loss on which backward is called."
            return line, cause, f"Add it to the loss. {_FREEZE}"
        owner = self.model.get_submodule(self.parameters[index][0].rpartition(".")[0])
        cause = "No operation that leads to the loss uses these parameters."
        return (
            _definition(owner, self.model),
            cause,
            f"Use them in the forward pass, or remove them. {_FREEZE}",
        )


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _first(table: dict[Any, int], index: int) -> Any:
    return next((key for key, parameters in table.items() if parameters >> index & 1), None)


def _cut(name: str, site: Site) -> Cut:
    if torch.is_grad_enabled():
        return Cut(site.line, name)
    frame = cut_off_checkpoint()
    if frame is None:
        return Cut(site.line, "no_grad")
    while frame.f_back and not is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return Cut(Line(frame.f_code.co_filename, frame.f_lineno), "checkpoint")


def _call(name: str) -> str:
    return ".data" if name == "data" else f"{name.strip('_')}()"


def _explain(cut: Cut) -> tuple[Line | None, str, str]:
    if cut.kind == "checkpoint":
        cause = "No input of this reentrant checkpoint requires a gradient, so backward never enters it."
        fix = "Pass `use_reentrant=False`."
    elif cut.kind == "no_grad":
        cause = "This line runs with gradients switched off, as under `torch.no_grad()`, and feeds the loss."
        fix = f"Move it out of the `no_grad` block. {_FREEZE}"
    elif cut.kind in ("tensor", "as_tensor", "asarray"):
        cause = f"`torch.{cut.kind}(...)` copies the values and leaves their graph behind."
        fix = "Join tensors with `torch.stack` or `torch.cat`, and use a single one as it is."
    elif cut.kind in ("detach", "detach_", "data"):
        cause = f"`{_call(cut.kind)}` cuts the graph between these parameters and the loss."
        fix = f"Take it out. {_FREEZE}"
    else:
        cause = (
            f"`{_call(cut.kind)}` has no derivative, and is the only way from these parameters to the loss."
        )
        fix = "Compute the loss from the values before it, or use a smooth stand-in such as `softmax`."
    return cut.line, cause, fix


def _effect(names: list[str]) -> str:
    count = "1 trainable parameter" if len(names) == 1 else f"{len(names)} trainable parameters"
    return f"So {count} got no gradient in any step."


def _definition(owner: nn.Module, model: nn.Module) -> Line | None:
    """The nearest `forward` around a module that the user wrote."""
    path = next(name for name, module in model.named_modules() if module is owner).split(".")
    for depth in range(len(path), -1, -1):
        code = getattr(type(model.get_submodule(".".join(path[:depth]))).forward, "__code__", None)
        if code and is_own(code.co_filename):
            return Line(code.co_filename, code.co_firstlineno)
    return None
