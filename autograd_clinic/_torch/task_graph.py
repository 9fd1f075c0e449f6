"""What GradNorm needs to know about a graph's checkpoints and its DistributedDataParallel wrapper."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from . import UnsupportedTorch

_ENQUEUED = "_static_graph_delay_allreduce_enqueued"


def _nearest(name: str, losses: Sequence[Tensor]) -> Iterator[Any]:
    """The nodes of one kind that backward meets first."""
    waiting, seen = [loss.grad_fn for loss in losses], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name() == name:
            yield node
        else:
            waiting += [child for child, _ in node.next_functions]


def has_reentrant_checkpoint(loss: Tensor) -> bool:
    return any(True for _ in _nearest("CheckpointFunctionBackward", [loss]))


@contextmanager
def hidden_from_ddp(losses: Sequence[Tensor]) -> Iterator[None]:
    """Inside this block, DDP does not take `autograd.grad` on these losses for the backward pass.

    With `static_graph=True`, DDP averages the first step's gradients at the end of the first pass through its
    outputs. If that pass only measures, there are no gradients yet, and the real ones are never averaged.
    """
    waiting = []
    for sink in _nearest("_DDPSinkBackward", losses):
        try:
            wrapper = sink.ddp_weakref()
            if wrapper.static_graph and not getattr(wrapper, _ENQUEUED):
                waiting.append(wrapper)
        except AttributeError as error:
            raise UnsupportedTorch("DDP keeps its record of the first step elsewhere") from error
    for wrapper in waiting:
        setattr(wrapper, _ENQUEUED, True)
    try:
        yield
    finally:
        for wrapper in waiting:
            setattr(wrapper, _ENQUEUED, False)
