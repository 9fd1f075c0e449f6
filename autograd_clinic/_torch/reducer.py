"""Has DistributedDataParallel's own reducer communicate gradients that were computed without it."""

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from . import UnsupportedTorch
from .patching import patch as replaced


def has_communication_hook(wrapper: DistributedDataParallel) -> bool:
    if not (hasattr(wrapper, "_comm_hooks") and hasattr(wrapper, "_run_ddp_forward")):
        raise UnsupportedTorch("DDP keeps its communication hooks elsewhere")
    return bool(wrapper._comm_hooks)


def reduce_gradients(wrapper: DistributedDataParallel) -> None:
    """An iteration that adds zero to every gradient, after which DDP sends them as it always does."""

    def zero() -> Tensor:
        return 0 * torch.stack([p.sum().float() for p in wrapper.parameters() if p.requires_grad]).sum()

    with (
        replaced(wrapper, "_run_ddp_forward", zero),
        replaced(wrapper, "require_backward_grad_sync", True),
        torch.enable_grad(),
    ):
        wrapper.forward().backward()
