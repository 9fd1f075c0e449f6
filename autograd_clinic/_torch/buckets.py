"""What DistributedDataParallel keeps in its gradient buckets."""

from typing import Any

from torch import nn


def bucketed_parameters(wrapper: Any) -> list[nn.Parameter]:
    """Those for whose gradients the buckets hold a place. A sparse gradient travels by itself."""
    parameters, is_sparse = wrapper._build_parameters_for_reducer()
    return [parameter for parameter, sparse in zip(parameters, is_sparse, strict=True) if not sparse]


def has_rebuilt_buckets(wrapper: Any) -> bool:
    return wrapper._has_rebuilt_buckets
