"""Averaging over ranks in such a way that an error on one rank reaches them all."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor


class RankAverager:
    """Averages over the processes that train together. Without a process group there is only this one."""

    def __init__(self, group: "dist.ProcessGroup | None", wanted: bool, device: torch.device) -> None:
        self.group, self.device = group, device
        self.in_process_group = dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size(group) if wanted and self.in_process_group else 1

    def mean(self, compute: Callable[[], Tensor], size: int, dtype: torch.dtype) -> Tensor:
        """The mean of each rank's `compute()`, a vector of `size` numbers.

        A rank whose `compute` fails still takes part, with a flag raised. Otherwise the rest would hang.
        """
        if self.count <= 1:
            return compute()
        message = torch.zeros(size + self.count, dtype=dtype, device=self.device)
        try:
            message[:size] = compute()
        except Exception:
            message[size + dist.get_rank(self.group)] = 1
            dist.all_reduce(message, group=self.group)
            raise
        dist.all_reduce(message, group=self.group)
        if failed := [str(rank) for rank, flag in enumerate(message[size:].tolist()) if flag]:
            raise RuntimeError(
                f"GradNorm stopped on every rank because of an error on rank {', '.join(failed)}. "
                "The message there names the cause. Nothing has changed."
            )
        return message[:size].div_(self.count)
