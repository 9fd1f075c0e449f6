"""Reads a budget, and says when it cannot be met."""

import math
import re
from numbers import Real

from .._text import size_text

_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_FORMS = 'Give a number of bytes, or text such as "8 GiB" or "500 MB".'


class BudgetTooSmall(ValueError):
    """No plan fits. `least_peak` is the smallest budget, in bytes, for which one does."""

    least_peak: int


def exact_text(size: int) -> str:
    return f"{size_text(size)} ({size:,} bytes)" if size >= 1024 else size_text(size)


def read_budget(budget: object, what: str = "budget") -> int:
    if isinstance(budget, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", budget.strip().lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"The {what} {budget!r} is not a size. {_FORMS}")
        size = float(match[1]) * _UNITS[match[2]]
    elif isinstance(budget, Real) and not isinstance(budget, bool):
        size = float(budget)
    else:
        raise TypeError(f"The {what} must be a size, not {type(budget).__name__}. {_FORMS}")
    if not 1 <= size < math.inf:
        raise ValueError(f"The {what} must be finite and at least one byte, but it is {budget!r}. {_FORMS}")
    return int(size)
