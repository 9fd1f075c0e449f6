"""The part of `accumulate` that deals with DistributedDataParallel.

DDP communicates during the last backward pass, which every rank must reach. Here a rank may have fewer
micro-batches than another, or none, or fail. So the ranks work alone, and meet once they have all finished.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._interrupts import contextmanager, is_interrupt
from .._torch.ddp import has_communication_hook, reduce_gradients
from .._torch.patching import patch

_BUCKET_BYTES = 25 * 2**20  # DDP's own default


@dataclass
class Totals:
    batches: int = 0
    count: float = 0.0
    loss: Tensor | float = 0.0


class Replicas:
    """A model's copies, one on each rank. Without a DDP wrapper there is one, and nothing to do."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self.size = 1
        self.hooked = any(map(has_communication_hook, self.wrappers))
        if not self.wrappers:
            return
        if any(wrapper.static_graph for wrapper in self.wrappers):
            raise ValueError(
                "Wrap the model without static_graph=True, which accumulate does not need. With it, DDP "
                "would count the micro-batches as one step, and silently stop averaging in ordinary steps."
            )
        self.group = self.wrappers[0].process_group
        if any(wrapper.process_group is not self.group for wrapper in self.wrappers):
            raise ValueError("The model's DDP wrappers use different process groups. Give them the same one.")
        self.size = dist.get_world_size(self.group)
        self.parameters = [
            parameter
            for wrapper in self.wrappers
            for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        ]
        self.device = next(self.wrappers[0].parameters()).device
        self.layouts: list[list[float]] = []  # for each parameter: ranks with a dense, a sparse gradient

    @contextmanager
    def working_alone(self, totals: Totals) -> Iterator[None]:
        """Nothing is sent inside the block. Afterwards `totals` covers all ranks, or all ranks raise."""
        if not self.wrappers:
            yield
            return
        try:
            with ExitStack() as patches:
                # `no_sync` is not enough: under it, forward may still wait for buffers or a bucket order.
                for wrapper in self.wrappers:
                    patches.enter_context(patch(wrapper, "forward", MethodType(_forward_alone, wrapper)))
                yield
        except BaseException as error:
            # The others must hear of it, or they would hang. An interrupt does not wait for them to listen.
            dist.all_reduce(self._news(Totals(), failed=True), group=self.group, async_op=is_interrupt(error))
            raise
        if failed := self._meet(totals):
            raise RuntimeError(
                f"accumulate failed on rank {', '.join(map(str, failed))}; the error there gives the cause. "
                "No rank's gradients have changed."
            )

    def _news(self, totals: Totals, failed: bool) -> Tensor:
        news = [totals.batches, totals.count, float(totals.loss)]
        news += [failed and rank == dist.get_rank(self.group) for rank in range(self.size)]
        for grad in (parameter.grad for parameter in self.parameters):
            news += [0, 0] if grad is None else [not grad.is_sparse, grad.is_sparse]
        return torch.tensor(news, dtype=torch.float64, device=self.device)

    def _meet(self, totals: Totals) -> list[int]:
        """Add up the totals, learn who has which gradients, and return the ranks that failed."""
        summed = self._news(totals, failed=False)
        dist.all_reduce(summed, group=self.group)
        batches, totals.count, totals.loss, *failures = summed[: 3 + self.size].tolist()
        totals.batches, self.layouts = int(batches), summed[3 + self.size :].view(-1, 2).tolist()
        return [rank for rank, failure in enumerate(failures) if failure]

    @torch.no_grad()
    def average(self) -> None:
        """Average the gradients and copy the first rank's buffers, as DDP does."""
        if self.size == 1:
            return
        if self.hooked and not any(sparse for _, sparse in self.layouts):
            for wrapper in self.wrappers:
                reduce_gradients(wrapper)
            for parameter, (dense, _) in zip(self.parameters, self.layouts, strict=True):
                if not dense:
                    parameter.grad = None
            return
        together = []
        for parameter, (dense, sparse) in zip(self.parameters, self.layouts, strict=True):
            grad = parameter.grad
            if dense:
                parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
                together.append(parameter.grad)
            elif sparse:
                parameter.grad = (_no_rows(parameter) if grad is None else grad.coalesce()) / self.size
                dist.all_reduce(parameter.grad, group=self.group)
        for flat in _in_buckets(together):
            dist.all_reduce(flat.div_(self.size), group=self.group)
        buffers = [
            buffer
            for wrapper in self.wrappers
            if wrapper.broadcast_buffers
            for name, buffer in wrapper.module.named_buffers()
            if name not in wrapper.parameters_to_ignore
        ]
        for flat in _in_buckets(buffers):
            dist.broadcast(flat, dist.get_global_rank(self.group, 0), group=self.group)


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids and (args or kwargs):  # DDP moves the inputs to its device
        (args,), (kwargs,) = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
    return wrapper.module(*args, **kwargs)


def _no_rows(table: Tensor) -> Tensor:
    """The sparse gradient of an embedding that was not used."""
    indices = table.new_empty(1, 0, dtype=torch.long)
    return torch.sparse_coo_tensor(indices, table[:0], table.shape, check_invariants=False)


def _in_buckets(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors joined into a few flat ones, and copy back what the caller does to each."""
    buckets: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + tensor.nbytes > _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[kind] = bucket, size + tensor.nbytes
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            yield bucket[0].view(-1)
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        yield flat
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
