"""Finds the real memory behind tensors of any layout."""

from collections.abc import Iterator

import torch
from torch import nn
from torch._subclasses import FakeTensor


def storages(value: object) -> Iterator[torch.UntypedStorage]:
    """The storages behind a tensor, or behind the tensors in a container."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from storages(item)
    elif not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor) or nn.parameter.is_lazy(value):
        return
    elif value.is_sparse:
        yield from storages([value._indices(), value._values()])
    elif hasattr(value, "__tensor_flatten__"):  # a wrapper around other tensors, such as DTensor
        yield from storages([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif value.layout == torch.strided:
        yield value.untyped_storage()
