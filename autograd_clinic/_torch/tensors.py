"""The memory behind tensors of any layout, and their version counters."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.parameter import is_lazy

NO_FAKE_TENSORS = (
    "Fake tensors are not supported: they have no memory to measure and no values to check. "
    "Make the model and its inputs outside FakeTensorMode, with a smaller batch if need be."
)


def has_storage(tensor: Tensor) -> bool:
    """False for a tensor that is sparse, lazy, or inside a transform such as `vmap`."""
    return torch._C._has_storage(tensor) and not is_lazy(tensor)


def is_dense(tensor: Tensor) -> bool:
    """An ordinary tensor, whose values can be read and reshaped."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor)
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def refuse_fake_tensors(tensors: Iterable[Tensor]) -> None:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or any(map(is_fake, tensors)):
        raise ValueError(NO_FAKE_TENSORS)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def stored_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that really hold this one's values: usually just itself."""
    if is_fake(tensor) or is_lazy(tensor) or tensor.is_meta:
        return
    if tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif hasattr(tensor, "__tensor_flatten__"):  # a wrapper around other tensors, such as DTensor
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from stored_parts(inner)
    elif has_storage(tensor):
        yield tensor


def local_values(tensor: Tensor) -> Tensor | None:
    """The values that this process holds: a sharded tensor's shard, or a sparse one's entries."""
    if type(tensor) is Tensor and not tensor.requires_grad and is_dense(tensor):  # as most gradients are
        return tensor
    parts = list(stored_parts(tensor))
    return parts[-1].detach() if parts and not parts[-1].is_nested else None


def norms_of(tensors: list[Tensor]) -> list[float]:
    """With no copy, and one wait for a GPU. Float16 gets its largest entry, since a sum overflows."""

    def norm_of(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype == torch.float16 and tensor.numel()
        return torch.linalg.vector_norm(tensor, torch.inf if is_half else 2)

    are_alike = len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
    if are_alike and tensors[0].dtype != torch.float16:
        return torch.stack(torch._foreach_norm(tensors)).tolist()
    norms = list(map(norm_of, tensors))
    if len({norm.device for norm in norms}) != 1:
        return [float(norm) for norm in norms]
    return torch.stack([norm.float() for norm in norms]).tolist()


def storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in stored_parts(tensor)]


def version_of(tensor: Tensor) -> int:
    """A count that in-place operations raise."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def declares_a_write(function: Any) -> bool:
    """Whether this is an operator from `torch.ops` whose schema says that it changes an argument."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(declares_a_write(getattr(function, name)) for name in function.overloads())
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable
