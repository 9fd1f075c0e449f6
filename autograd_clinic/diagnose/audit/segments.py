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
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from ..._torch.checkpoints import Call, in_backward, intercepted, replaced, unobserved, version_of
from ...observe.reachable import Slot, reachable
from ...observe.source import Line, is_own, own_line, running_line
from .passes import Pass, leaves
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
        self.stashed: tuple[str, Line | None] | None = None  # a tensor that left it without being returned
        self.roots = _named_arguments(call)
        with unobserved():
            tensors = [value for value in call.args if isinstance(value, Tensor)]
            self.linked = any(tensor.requires_grad for tensor in tensors)
            self.only_integers = bool(tensors) and not any(tensor.is_floating_point() for tensor in tensors)
            self._inputs = {
                name: (value.detach(), version_of(value))
                for name, value in self.roots.items()
                if isinstance(value, Tensor)
            }
            self.overwritten_input: str | None = None
            containers = {n: v for n, v in self.roots.items() if not callable(v)} if call.reentrant else {}
            self.hidden_input = _tensor_within(containers, lambda tensor: tensor.requires_grad)
        self.roots = {name: value for name, value in self.roots.items() if not isinstance(value, Tensor)}
        survey.segments.append(self)

    def _input(self, name: str) -> Tensor:
        return self._inputs[name][0]

    def _slots(self) -> list[Slot]:
        slots = list(reachable(self.roots, self.recorder.module_names, limit=600, hooks=True))
        return slots + [Slot(name, t, partial(self._input, name)) for name, (t, _) in self._inputs.items()]

    @contextmanager
    def _passing(self, record: Pass, **options: bool) -> Iterator[None]:
        with unobserved():
            slots = self._slots()
            record.stamps = {slot.path: stamp(slot.value) for slot in reversed(slots)}
        if record is self.forward_pass and self.survey.watchpoint:
            self.survey.watchpoint.offer(self.number, slots)
        del slots
        with self.recorder.recording(record, note_random=self.hand_written is not None, **options):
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
        changed = (name for name, (tensor, version) in self._inputs.items() if version_of(tensor) != version)
        self.overwritten_input = next(changed, None)
        self.roots, self._inputs = {}, {}

    def returned(self, output: object) -> None:
        """A reentrant checkpoint tracks a tensor or a tuple of tensors, and looks into nothing else."""
        for part in output if type(output) is tuple or hasattr(output, "_fields") else [output]:  # type: ignore[attr-defined]
            with unobserved():
                if _tensor_within({"output": part}, lambda t: t.is_floating_point() and not t.requires_grad):
                    self.hidden_output = type(part).__name__
        with unobserved():
            returned = {id(leaf) for leaf in leaves(output)}
            alive = {
                id(tensor): line
                for made, line in self.forward_pass.made
                if (tensor := made()) is not None
                and tensor.is_floating_point()
                and id(tensor) not in returned
            }
            if alive:
                held = (
                    (slot.path, alive[id(slot.value)]) for slot in self._slots() if id(slot.value) in alive
                )
                self.stashed = next(held, None)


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
            self._follow_hooks(undo)
            undo.enter_context(intercepted(lambda call: Segment(self, call)))
            try:
                yield
            finally:
                for segment in self.segments:
                    segment.finish()

    def _follow_hooks(self, undo: ExitStack) -> None:
        """A block under the user's `saved_tensors_hooks` is a segment if unpacking runs it again."""
        enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__
        blocks: list[tuple[object, ExitStack]] = []

        def followed_enter(hooks: Any) -> Any:
            unpack = hooks.unpack_hook
            code = getattr(unpack, "__code__", None)
            if in_backward() or code is None or not is_own(code.co_filename):
                return enter(hooks)
            segment = Segment(self, Call(unpack, (), {}, False, True), "saved_tensors_hooks")

            def followed_unpack(packed: Any) -> Any:
                if segment.replays:
                    return unpack(packed)
                with segment.replay():
                    tensor = unpack(packed)
                segment.replays[0].differentiated = len(segment.replays[0].operations) > 1
                return tensor

            with replaced(hooks, "unpack_hook", followed_unpack):
                result = enter(hooks)
            blocks.append((hooks, block := undo.enter_context(ExitStack())))
            block.enter_context(segment.forward())
            return result

        def followed_leave(hooks: Any, *error: Any) -> Any:
            if blocks and blocks[-1][0] is hooks:
                blocks.pop()[1].close()
            return leave(hooks, *error)

        undo.enter_context(replaced(saved_tensors_hooks, "__enter__", followed_enter))
        undo.enter_context(replaced(saved_tensors_hooks, "__exit__", followed_leave))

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
    found: list[type[Function]] = []
    waiting = [Function]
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
        kinds: list[type[Function]] = [*_users_functions(), CheckpointFunction]
        for kind in kinds:
            undo.enter_context(replaced(kind, "backward", guarded(kind.backward)))
        yield
