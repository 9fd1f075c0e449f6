"""The arrows of the graph, from torchviz."""

import re
import warnings
from dataclasses import dataclass

from ..._interrupts import uninterruptible
from ..._torch.autograd import Node
from ..._torch.tensors import NotAView


@dataclass(eq=False)
class _Function:
    next_functions: list[tuple["_Function", int]]


@dataclass(eq=False)
class _Output(NotAView):
    grad_fn: _Function

    def size(self) -> tuple[int, ...]:
        return ()


@uninterruptible  # it imports torchviz, and changes the warning filters
def edges(nodes: list[Node]) -> list[tuple[int, int]]:
    """The (from, to) positions of every arrow that `torchviz.make_dot` draws between these nodes.

    torchviz gets a copy with no tensors in it: on the real graph it unpacks what custom functions saved,
    which reruns checkpoints and fails after backward. Every node is an output, in forward order, so that its
    recursive walk is never more than one call deep.
    """
    copies: list[_Function] = []
    for node in nodes:
        copies.append(_Function([(copies[parent], 0) for parent in node.parents]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torchviz uses distutils
        from torchviz import make_dot

        source = make_dot(tuple(map(_Output, copies))).source
    position = {str(id(copy)): index for index, copy in enumerate(copies)}
    pairs = dict.fromkeys(re.findall(r"(\d+) -> (\d+)", source))
    return [(position[tail], position[head]) for tail, head in pairs if head in position]
