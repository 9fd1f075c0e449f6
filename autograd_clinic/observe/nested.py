"""The one walk over nested arguments and results."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_DEPTH = 8  # deeper than any model's output, and an end for a container that holds itself


def values_in(value: object, *, objects: bool = False, depth: int = _DEPTH) -> Iterator[Any]:
    """What lists, tuples and mappings hold, at any depth. With `objects`, attributes are followed too."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in (value.values() if isinstance(value, Mapping) else value) if depth else ():
            yield from values_in(item, objects=objects, depth=depth - 1)
    elif objects and hasattr(value, "__dict__") and not callable(value):
        yield from values_in(vars(value), objects=True, depth=depth)
    else:
        yield value


def tensors_in(value: object, *, objects: bool = False) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [item for item in values_in(value, objects=objects) if isinstance(item, Tensor)]
