"""A checkpoint that `torch.compile` takes whole even if its function has side effects, as on a cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def compiled_checkpoint(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Only for code that is being compiled. The side effects happen once, in the forward pass."""
    before = _allow_side_effects(True)

    def run(*args: Any) -> Any:
        _allow_side_effects(before)  # the compiler has read the setting by now
        return function(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def _allow_side_effects(allow: bool) -> bool:
    before = torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = allow
    return before


# So it runs while the compiler traces, and never again. `assume_constant_result` would import the compiler.
vars(_allow_side_effects)["_dynamo_marked_constant"] = True
