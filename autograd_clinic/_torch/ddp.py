"""What the instruments need from inside DistributedDataParallel."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._interrupts import contextmanager
from . import UnsupportedTorch
from .patching import patch

_FIRST_STEP_SEEN = "_static_graph_delay_allreduce_enqueued"


def has_communication_hook(wrapper: DistributedDataParallel) -> bool:
    if not (hasattr(wrapper, "_comm_hooks") and hasattr(wrapper, "_run_ddp_forward")):
        raise UnsupportedTorch("DDP keeps its communication hooks elsewhere")
    return bool(wrapper._comm_hooks)


def reduce_gradients(wrapper: DistributedDataParallel) -> None:
    """An iteration that adds zero to every gradient, after which DDP sends them as it always does."""

    def zero() -> Tensor:
        return 0 * torch.stack([p.sum().float() for p in wrapper.parameters() if p.requires_grad]).sum()

    with (
        patch(wrapper, "_run_ddp_forward", zero),
        patch(wrapper, "require_backward_grad_sync", True),
        torch.enable_grad(),
    ):
        wrapper.forward().backward()


def is_ddp_output(node: Any) -> bool:
    return node.name() == "_DDPSinkBackward"


@contextmanager
def hidden_from_ddp(nodes: Iterable[Any]) -> Iterator[None]:
    """Inside this block, DDP does not take `autograd.grad` through these nodes for the backward pass.

    With `static_graph=True`, DDP averages the first step's gradients at the end of the first pass through its
    outputs. If that pass only measures, there are no gradients yet, and the real ones are never averaged.
    """
    with ExitStack() as patches:
        for output in filter(is_ddp_output, nodes):
            try:
                wrapper = output.ddp_weakref()
                if wrapper.static_graph and not getattr(wrapper, _FIRST_STEP_SEEN):
                    patches.enter_context(patch(wrapper, _FIRST_STEP_SEEN, True))
            except AttributeError as error:
                raise UnsupportedTorch("DDP keeps its record of the first step elsewhere") from error
        yield


def bucketed_parameters(wrapper: Any) -> list[Tensor]:
    """Those for whose gradients the buckets hold a place. A sparse gradient travels by itself."""
    tables = [part for part in wrapper.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    sparse = {table.weight for table in tables if table.sparse}
    return [p for p in wrapper._module_parameters if p.requires_grad and p not in sparse]


def default_store() -> Any:
    """The process group's key-value store, through which ranks can talk without waiting for each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_rebuilt_buckets(wrapper: Any) -> bool:
    return wrapper._has_rebuilt_buckets


def abandon_reduction(wrapper: Any) -> None:
    """After a backward pass that left DDP waiting, with which its next forward pass would raise."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError:
        wrapper.reducer._reset_state()
