"""Records what a DDP wrapper and its model do, in the order in which they do it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.module_tracker import ModuleTracker

from autograd_clinic._text import device_text

WRAPPER, NETWORK = "DDP wrapper", "between ranks"

Kind = Literal["forward", "replay", "gradient ready", "all-reduce"]


class Event(NamedTuple):
    kind: Kind
    part: str  # a child of the model, WRAPPER or NETWORK
    iteration: int
    parameter: str = ""


@dataclass
class Recording:
    """One rank's events, and the error that ended them, if one did."""

    parts: list[str]
    where: str
    events: list[Event] = field(default_factory=list)
    error: str = ""

    def count(self, kind: Kind, part: str | None = None) -> int:
        return sum(event.kind == kind and part in (None, event.part) for event in self.events)

    def add(self, kind: Kind, part: str, parameter: str = "") -> None:
        last = self.events[-1] if self.events else Event("forward", "", 1)
        begins = kind == "forward" and last.kind != "forward"
        self.events.append(Event(kind, part, last.iteration + begins, parameter))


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
    phase, active = ModuleTracker(), True

    def called(part: str, *_: Any) -> None:
        recording.add("replay" if phase.is_bw else "forward", part)

    def ready(name: str, _: torch.Tensor) -> None:
        recording.add("gradient ready", name.split(".")[0], name)

    def all_reduce(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if active:  # a communication hook cannot be removed
            recording.add("all-reduce", NETWORK)
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, all_reduce)
    with ExitStack() as hooks:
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
