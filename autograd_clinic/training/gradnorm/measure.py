"""One task's gradient at the shared layer, and the reasons why there may be none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch.checkpoints import is_reentrant_checkpoint
from ...observe.graph import walk

_USE_NON_REENTRANT = "Pass use_reentrant=False, or end the checkpoint before the shared layer."


def checked_losses(losses: Sequence[Tensor] | Tensor, tasks: int) -> list[Tensor]:
    """The losses as a list of scalars, each with a graph."""
    if isinstance(losses, Tensor):
        losses = list(losses) if losses.dim() else [losses]
    if not isinstance(losses, Sequence):
        raise TypeError(f"losses must be a list with one loss for each task, not {type(losses).__name__}.")
    if len(losses) != tasks:
        raise ValueError(
            f"GradNorm was made for {tasks} tasks, but the number of losses is {len(losses)}. "
            "Pass one loss for each task, without summing them."
        )
    for task, loss in enumerate(losses):
        if not isinstance(loss, Tensor):
            raise TypeError(f"losses[{task}] is a {type(loss).__name__}. Pass the tensor, without .item().")
        if loss.numel() != 1:
            raise ValueError(
                f"losses[{task}] has shape {list(loss.shape)}. Reduce it to a scalar with .mean()."
            )
        if not loss.requires_grad:
            raise ValueError(
                f"losses[{task}] does not reach the shared layer: it has no graph. Look for .detach(), "
                "no_grad, or a reentrant checkpoint whose inputs need no gradient "
                "(use_reentrant=False fixes that)."
            )
    return [loss.reshape(()) for loss in losses]


def task_gradient(task: int, loss: Tensor, shared: list[Tensor], factor: float, dtype: torch.dtype) -> Tensor:
    """The gradient of `loss` for `shared`, as one vector. It touches no `.grad`, and the graph stays whole.

    The gradient travels multiplied by `factor`, which matters only to the range of float16.
    """
    try:
        parts = torch.autograd.grad(
            loss, shared, torch.ones_like(loss) * factor, retain_graph=True, allow_unused=True
        )
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise ValueError(
            f"A reentrant checkpoint hides the path from losses[{task}] to the shared layer. "
            + _USE_NON_REENTRANT
        ) from error
    if missing := [index for index, part in enumerate(parts) if part is None]:
        what = "the shared layer"
        if len(missing) < len(shared):
            what = f"the shared layer's parameter of shape {list(shared[missing[0]].shape)}"
        advice = "Look for .detach() or no_grad on the way, and share only parameters that every task uses."
        if any(map(is_reentrant_checkpoint, walk([loss]))):
            advice = f"A reentrant checkpoint hides its parameters. {_USE_NON_REENTRANT} Or: {advice}"
        raise ValueError(f"losses[{task}] does not reach {what}. {advice}")
    return torch.cat([part.to_dense().to(shared[0].device, dtype).flatten() for part in parts]).div_(factor)
