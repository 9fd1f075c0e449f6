"""The one walk over an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from .._torch.autograd import Node, Recording, read_nodes


def walk(roots: Iterable[Any], stop_at: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each graph node behind these tensors or nodes, once. It goes no further than a node to `stop_at`."""
    waiting: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root for root in roots]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if stop_at is None or not stop_at(node):
                for parent, _ in node.next_functions:
                    waiting.append(parent)


def leaves_behind(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass from `roots` adds to."""
    roots = list(roots)
    yield from (root for root in roots if root.requires_grad and root.is_leaf)
    for node in walk(roots):
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable


def read_graph(output: Tensor) -> Recording:
    """Everything that backward from `output` would visit, with what each node has saved."""
    if output.requires_grad and output.is_leaf:
        return Recording([Node("AccumulateGrad", [], leaf=output)])
    return read_nodes(walk([output]))
