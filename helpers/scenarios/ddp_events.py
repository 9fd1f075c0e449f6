"""Records what a DDP wrapper and its model do, in the order in which they do it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from autograd_clinic._text import device_text
from autograd_clinic._torch.thread_state import in_backward
from autograd_clinic.observe import Backward, Checkpoint, Listener, listening

WRAPPER, NETWORK = "DDP wrapper", "between ranks"

Kind = Literal["forward", "replay", "gradient ready", "all-reduce"]


class Event(NamedTuple):
    kind: Kind
    part: str  # a child of the model, WRAPPER or NETWORK
    iteration: int
    parameter: str = ""
    frame: int = 0  # which of the iteration's calls of the model this is, or replays. 0 for neither.


@dataclass
class Recording:
    """One rank's events, and the error that ended them, if one did."""

    parts: list[str]
    where: str
    events: list[Event] = field(default_factory=list)
    error: str = ""

    def count(self, kind: Kind, part: str | None = None) -> int:
        return sum(event.kind == kind and part in (None, event.part) for event in self.events)

    def add(self, kind: Kind, part: str, parameter: str = "", frame: int = 0) -> None:
        last = self.events[-1] if self.events else Event("forward", "", 1)
        begins = kind == "forward" and last.kind != "forward"
        self.events.append(Event(kind, part, last.iteration + begins, parameter, frame))


class _Frames(Listener):
    """Numbers the calls of the model between backward passes, and tells which one a replay repeats."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.finished = model, 0
        self.of_checkpoint: WeakKeyDictionary[Checkpoint, int] = WeakKeyDictionary()
        self.replaying: list[int] = []

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self.model and not in_backward():
            self.finished += 1

    def checkpoint_called(self, checkpoint: Checkpoint, args: Any, kwargs: Any) -> None:
        self.of_checkpoint[checkpoint] = self.current

    def before_pass(self, checkpoint: Checkpoint, replay: bool) -> None:
        if replay:
            self.replaying.append(self.of_checkpoint.get(checkpoint, 0))

    def after_pass(self, checkpoint: Checkpoint, finished: bool) -> None:
        del self.replaying[-1:]

    def before_backward(self, backward: Backward) -> None:
        self.finished = 0

    @property
    def current(self) -> int:
        if in_backward():
            return self.replaying[-1] if self.replaying else 0
        return self.finished + 1


@contextmanager
def record_ddp(ddp: DistributedDataParallel) -> Iterator[Recording]:
    """Record forward calls, replays, ready gradients and all-reduces. Use it once for each wrapper.

    A `RuntimeError` ends the block and is kept in `.error`, so that the events that led to it can be seen.
    """
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"record_ddp takes a DistributedDataParallel wrapper, not a {type(ddp).__name__}.")
    parameters = dict(ddp.module.named_parameters())
    device = device_text(next(iter(parameters.values())).device)
    where = f"rank {dist.get_rank()} of {dist.get_world_size()}, {dist.get_backend()} on {device}"
    recording = Recording(list(dict.fromkeys(name.split(".")[0] for name in parameters)), where)
    frames, active = _Frames(ddp.module), True

    def called(part: str, *_: Any) -> None:
        recording.add("replay" if in_backward() else "forward", part, frame=frames.current)

    def ready(name: str, _: torch.Tensor) -> None:
        recording.add("gradient ready", name.split(".")[0], name)

    def all_reduce(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if active:  # a communication hook cannot be removed
            recording.add("all-reduce", NETWORK)
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, all_reduce)
    with listening(frames), ExitStack() as hooks:
        for part, module in [(WRAPPER, ddp), *ddp.module.named_children()]:
            if part == WRAPPER or part in recording.parts:
                hooks.enter_context(module.register_forward_pre_hook(partial(called, part)))
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(ready, name)))
        try:
            yield recording
        except RuntimeError as error:
            recording.error = str(error)
        finally:
            active = False
