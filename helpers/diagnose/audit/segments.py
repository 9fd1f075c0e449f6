"""Finds the segments of a step that are run twice: PyTorch's checkpoints, and hand-written ones."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from ..._internals.checkpoints import Call, intercepted, replaced, unobserved, version_of
from ..._source import Line, own_line, running_line
from ..reachable import reachable
from .passes import Pass
from .recorder import Recorder
from .watchpoint import Watchpoint, stamp

_REPLAYS_KEPT = 2
_REENTRIES = 3  # how often one segment's backward may be running inside itself
_DEPTH = 40  # how deeply backward may call backward. PyTorch starts a new thread at every 60th level.


class Runaway(RuntimeError):
    def __init__(self) -> None:
        super().__init__("a replay's backward keeps calling itself")


class Segment:
    """One call of a checkpoint, or of an `autograd.Function` that may turn out to be one."""

    def __init__(self, survey: "Survey", call: Call, hand_written: str | None = None) -> None:
        self.survey, self.recorder = survey, survey.recorder
        self.number, self.line, self.caller = len(survey.segments), own_line(), survey.recorder.module
        self.reentrant, self.preserves_rng, self.hand_written = (
            call.reentrant,
            call.preserves_rng,
            hand_written,
        )
        self.in_training = hand_written is not None or torch.is_grad_enabled()
        self.forward_pass, self.replays = Pass(), list[Pass]()
        self.module = _module_behind(call.function, self.recorder.module_names)
        self.by_transformers = "transformers" in Path((running_line() or Line("", 0)).file).parts
        self.hidden_output: str | None = None
        self.roots = _named_arguments(call)
        with unobserved():
            tensors = [value for value in call.args if isinstance(value, Tensor)]
            self.linked = any(tensor.requires_grad for tensor in tensors)
            self.only_integers = bool(tensors) and not any(tensor.is_floating_point() for tensor in tensors)
            self._inputs = [(tensor.detach(), version_of(tensor)) for tensor in tensors]
            self.input_overwritten = False
            containers = {n: v for n, v in self.roots.items() if not callable(v)} if call.reentrant else {}
            self.hidden_input = _tensor_within(containers, lambda tensor: tensor.requires_grad)
        self.roots = {name: value for name, value in self.roots.items() if not isinstance(value, Tensor)}
        survey.segments.append(self)

    @contextmanager
    def _passing(self, record: Pass, **options: bool) -> Iterator[None]:
        with unobserved():
            slots = list(reachable(self.roots, self.recorder.module_names, limit=600))
            record.stamps = {slot.path: stamp(slot.value) for slot in reversed(slots)}
        if record is self.forward_pass and self.survey.watchpoint:
            self.survey.watchpoint.offer(self.number, slots)
        del slots
        with self.recorder.recording(record, **options):
            yield

    def forward(self) -> AbstractContextManager[None]:
        return self._passing(self.forward_pass)

    def replay(self) -> AbstractContextManager[None]:
        record = Pass()
        if len(self.replays) < _REPLAYS_KEPT:
            self.replays.append(record)
        return self._passing(record, only_with_grad=self.hand_written is not None)

    def finish(self) -> None:
        """Let go of the step's tensors."""
        self.input_overwritten = any(version_of(tensor) != version for tensor, version in self._inputs)
        self.roots, self._inputs = {}, []

    def returned(self, output: object) -> None:
        """A reentrant checkpoint tracks a tensor or a tuple of tensors, and looks into nothing else."""
        for part in output if type(output) is tuple or hasattr(output, "_fields") else [output]:  # type: ignore[attr-defined]
            with unobserved():
                if _tensor_within({"output": part}, lambda t: t.is_floating_point() and not t.requires_grad):
                    self.hidden_output = type(part).__name__


def _module_behind(function: Any, names: dict[nn.Module, str]) -> str | None:
    """The module that a checkpointed function is, or is the `forward` of."""
    candidates = [function]
    while isinstance(function, partial):
        candidates += [function.func, *function.args[:1]]
        function = function.func
    if getattr(function, "__name__", "") in ("forward", "__call__", "_wrapped_call_impl"):
        candidates.append(getattr(function, "__self__", None))
    return next((names[c] for c in candidates if isinstance(c, nn.Module) and c in names), None)


def _named_arguments(call: Call) -> dict[str, Any]:
    function = call.function.forward if isinstance(call.function, nn.Module) else call.function
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    names += [f"args[{index}]" for index in range(len(names), len(call.args))]
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs, "function": call.function}


def _tensor_within(roots: dict[str, Any], test: Callable[[Tensor], bool]) -> str | None:
    slots = reachable(roots, {}, limit=200)
    found = (s for s in slots if isinstance(s.value, Tensor) and not isinstance(s.value, nn.Parameter))
    return next((slot.path for slot in found if test(slot.value)), None)


class Survey:
    """The segments of one run, in the order in which they were called."""

    def __init__(self, model: nn.Module, watchpoint: Watchpoint | None = None) -> None:
        self.recorder, self.watchpoint = Recorder(model), watchpoint
        self.segments: list[Segment] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self.recorder.listening())
            for kind in _users_functions():
                self._follow(kind, undo)
            undo.enter_context(intercepted(lambda call: Segment(self, call)))
            try:
                yield
            finally:
                for segment in self.segments:
                    segment.finish()

    def _follow(self, kind: type[Function], undo: ExitStack) -> None:
        forward, backward, set_up = kind.forward, kind.backward, vars(kind).get("setup_context")
        latest: list[Segment] = []

        @wraps(forward)
        def followed_forward(*args: Any, **kwargs: Any) -> Any:
            segment = Segment(self, Call(forward, args, {}, True, True), kind.__name__)
            with segment.forward():
                output = forward(*args, **kwargs)
            if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
                args[0].audited_segment = segment  # type: ignore[attr-defined]
            latest[:] = [segment]
            return output

        def followed_set_up(ctx: Any, inputs: Any, output: Any) -> Any:
            ctx.audited_segment = latest[0] if latest else None
            return set_up.__get__(None, kind)(ctx, inputs, output)  # type: ignore[union-attr]

        @wraps(backward)
        def followed_backward(ctx: Any, *gradients: Any) -> Any:
            if (segment := getattr(ctx, "audited_segment", None)) is None:
                return backward(ctx, *gradients)
            with segment.replay():
                return backward(ctx, *gradients)

        undo.enter_context(replaced(kind, "forward", staticmethod(followed_forward)))
        undo.enter_context(replaced(kind, "backward", staticmethod(followed_backward)))
        if set_up is not None:
            undo.enter_context(replaced(kind, "setup_context", staticmethod(followed_set_up)))


def _users_functions() -> list[type[Function]]:
    """Every `autograd.Function` from outside PyTorch. Subclasses come first, so they wrap originals."""
    found, waiting = [], [Function]
    while waiting:
        found.append(kind := waiting.pop())
        waiting += kind.__subclasses__()
    ours = [kind for kind in dict.fromkeys(reversed(found)) if kind.__module__.split(".")[0] != "torch"]
    return [kind for kind in ours if kind.backward is not Function.backward]


@contextmanager
def runaways_stopped() -> Iterator[None]:
    """Raise `Runaway` where a reentrant backward would otherwise call itself until memory is gone."""
    active: Counter[int] = Counter()

    def guarded(backward: Callable[..., Any]) -> Any:
        @wraps(backward)
        def run(ctx: Any, *gradients: Any) -> Any:
            active[id(ctx)] += 1
            try:
                if active[id(ctx)] > _REENTRIES or len(active) > _DEPTH:
                    raise Runaway
                return backward(ctx, *gradients)
            finally:
                active.subtract([id(ctx)])
                if not active[id(ctx)]:
                    del active[id(ctx)]

        return staticmethod(run)

    with ExitStack() as undo:
        for kind in [*_users_functions(), CheckpointFunction]:
            undo.enter_context(replaced(kind, "backward", guarded(kind.backward)))
        yield
