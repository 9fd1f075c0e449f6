"""`watch`: listens to a loop's operations, backward passes and updates, and divides them into steps."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..._torch import loop_events
from ..._torch.loop_events import Backward
from ..report import Report
from .census import Census
from .gradients import Gradients
from .growth import Growth
from .sites import Site, Sites
from .stale import Stale

LEAST_STEPS = 8
_LEAST_LEVEL_STEPS = 3  # enough where nothing at all outlives the next step
_MOST_PASSES = 64  # forward passes between two steps that are told apart
_ENDS = 100  # operations at each end of a forward pass that are always followed
_MAKE_NOTHING = frozenset(
    {"size", "dim", "view", "transpose", "permute", "squeeze", "unsqueeze", "expand", "chunk", "split"}
)
_HANDLED_WITHOUT_TENSOR = frozenset({"__setitem__", "__set__", "numpy"})


@contextmanager
def watch(model: nn.Module) -> Iterator[Report]:
    """Look for memory that piles up, missing gradients and stale graphs in an unchanged training loop.

        with watch(model) as report:
            train()
        print(report)

    The report is filled in when the block ends, also if it ends with an exception.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"watch takes an nn.Module, not {type(model).__name__}. For several models, "
            "write watch(nn.ModuleList([first, second]))."
        )
    loop_events.check()
    report = Report("watch", unchecked=["Anything so far: the report is filled in when the block ends."])
    observer = _Observer(model, sys._getframe(2))
    finished = False
    try:
        with observer.listening():
            yield report
        finished = True
    finally:
        observer.conclude(report, finished)


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, entry: FrameType) -> None:
        super().__init__()
        self.sites, self.census = Sites(entry), Census()
        self.growth, self.stale = Growth(model, self.census), Stale(model, self.census)
        self.gradients = Gradients(model)
        self.thread = threading.get_ident()
        self.stepping: set[Site] = set()  # the backward passes and updates of the current step
        self.used: set[int] = set()  # the parameters of the current forward pass
        self.module_call: object = None
        self.passes = self.position = self.skip_until = 0  # the last two count operations in a pass
        self.resting = self.busy = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.gradients.close)
            stack.enter_context(register_optimizer_step_pre_hook(self.before_update))
            stack.enter_context(register_optimizer_step_post_hook(self.after_update))
            stack.enter_context(loop_events.around_backward(self.backward))
            stack.enter_context(loop_events.on_new_hook(self.new_hook))
            stack.enter_context(loop_events.keeping_fast_paths(self))
            stack.enter_context(loop_events.around_zero_grad(self.unobserved))
            stack.callback(loop_events.leave, self)
            loop_events.enter(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if is_compiling():
            return result
        name = getattr(func, "__name__", "")
        if name in _MAKE_NOTHING and not self.gradients.tracing:
            return result
        if isinstance(result, Tensor):
            in_the_middle = _ENDS < self.position < self.skip_until - 1 and not self.census.in_backward
            if in_the_middle and result.requires_grad and args and result is not args[0]:
                self.position += 1
                return result
            made: Any = (result,)
        elif isinstance(result, tuple) and result and isinstance(result[0], Tensor):
            made = [item for item in result if isinstance(item, Tensor)]
        elif name in _HANDLED_WITHOUT_TENSOR:
            made = args[:1]
        elif self.gradients.tracing:
            made = ()
        else:
            return result
        try:
            self.record(func, name, args, kwargs or {}, result, made)
        except (RuntimeError, ValueError):  # a tensor without plain memory: sparse, lazy or inside `vmap`
            return result
        return result

    def record(self, func: Any, name: str, args: Any, kwargs: Any, result: Any, made: Any) -> None:
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        elif name == "__set__":
            if getattr(func.__self__, "__name__", "") == "grad" and args[1] is not None:
                self.gradients.assigned(args[0])
            return
        census = self.census
        source: Any = args[0] if args else None
        if made and made[0].requires_grad and not census.in_backward:
            if self.passes < _MOST_PASSES:
                self.note_parameters(args, made[0])
            self.position += 1
        site = self.sites.here(3)
        if self.gradients.tracing and not census.in_backward:
            self.gradients.trace(name, args, kwargs, result, site)
        for tensor in made:
            if tensor is source and (_is_in_place(name) or kwargs.get("inplace")):
                census.written(tensor, site)
                census.add(tensor, source, name, site)
            elif kwargs and tensor is kwargs.get("out"):
                census.written(tensor, site)
            elif len(made) == 1 or all(tensor is not argument for argument in args):
                census.add(tensor, source, name, site)

    def note_parameters(self, args: Any, result: Tensor) -> None:
        """A new forward pass starts when a parameter is used again, except within one call of a module."""
        for value in args:
            if type(value) is list and value:  # a recurrent layer's weights
                value = value[0]
            if type(value) is nn.Parameter and value is not result:
                if not self.used or id(value) in self.used:
                    self.used.clear()
                    if (call := loop_events.outermost_module_call()) is not self.module_call:
                        self.module_call = call
                        self.new_pass()
                self.used.add(id(value))
                return

    def new_pass(self) -> None:
        self.census.end_turn()
        if self.passes >= 4 and (self.passes < 8 or self.passes % 8 == 0):
            self.growth.check_passes()
        self.passes += 1
        self.plan_pass()

    def plan_pass(self) -> None:
        """Saves time by skipping the middle of a long pass. A graph kept there keeps its start alive too."""
        piling = any(pile.of_graphs and pile.height > 2 for pile in self.census.piles)
        calm = self.census.step >= 2 and self.passes == 1 and not piling and not self.gradients.tracing
        self.skip_until = self.position - _ENDS if calm else 0
        self.position = 0

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        was_on, self.busy = loop_events.leave(self), True
        try:
            yield
        finally:
            self.busy = False
            if was_on:
                loop_events.enter(self)

    def backward(self, backward: Backward, run: Callable[[], Any]) -> Any:
        if self.census.in_backward or threading.get_ident() != self.thread:
            return run()
        site = self.sites.here()

        def observed() -> Any:
            """PyTorch has set the mode aside for this call, but hooks may keep tensors during it."""
            self.census.in_backward, self.busy = True, False
            loop_events.enter(self)
            try:
                return run()
            finally:
                loop_events.leave(self)
                self.census.in_backward, self.busy = False, True

        with self.unobserved():
            self.gradients.before_backward(backward.roots)
            self.growth.before_backward(backward, site)
            result = self.stale.run(backward, site, observed)
            if backward.fills_grad or not backward.retains:
                self.advance(site)
        return result

    def advance(self, site: Site) -> None:
        """A step is counted when a line runs again. So a loop with two backward passes takes one step."""
        if not self.stepping or site in self.stepping:
            self.stepping.clear()
            self.growth.end_step()
            self.gradients.end_step(self.census.step)
            self.passes = 0
        self.stepping.add(site)
        self.used.clear()

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """An optimizer's many small operations are not followed, unless it runs the user's closure."""
        if threading.get_ident() == self.thread and not self.census.in_backward and not is_compiling():
            self.stale.updates[optimizer] = site = self.sites.here()
            site.tensors.closed = True  # an optimizer's own state is no leak
            self.census.updates += 1
            if not any(map(callable, [*args[1:], *kwargs.values()])) and loop_events.is_innermost(self):
                self.resting = loop_events.leave(self)
                with self.unobserved():
                    self.advance(site)

    def after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.resting and threading.get_ident() == self.thread:
            self.resting = False
            loop_events.enter(self)

    def new_hook(self, handle: RemovableHandle) -> None:
        if not self.busy and threading.get_ident() == self.thread:
            self.growth.new_hook(handle, self.sites.here())

    def conclude(self, report: Report, finished: bool) -> None:
        self.census.end_turn()
        if finished:
            self.growth.check_passes()
        steps = self.census.step
        report.findings += self.stale.findings.values()
        report.findings += self.growth.findings(finished)
        report.findings += self.gradients.findings(LEAST_STEPS)
        report.unchecked.clear()
        count = f"{steps} step{'s' * (steps != 1)}"
        level = all(pile.record <= 2 for pile in self.census.piles) and self.gradients.all_served()
        if steps >= (_LEAST_LEVEL_STEPS if level else LEAST_STEPS):
            report.notes.append(f"Watched {count}.")
        else:
            report.unchecked.append(
                f"Growth and missing gradients: the loop finished {count} with a backward pass on this "
                f"thread, and it takes {LEAST_STEPS} to judge them."
            )
        if not finished and not self.stale.findings:
            report.unchecked.append("The rest of the loop, because an exception ended it.")


def _is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or name.startswith("__i")
    return name.endswith("_") and name != "requires_grad_"
