"""Keeps the profiler's record bounded. It grows with all that PyTorch does, inner loops included."""

import sys
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch.autograd import next_node_number
from ..observe import Backward, Listener, Stop, Stretch
from ..observe.graph import walk

_NODES = 3  # of the graph, made or run, take as much record as one ordinary call: a linear layer makes 2 to 4
_MODULES = 3  # calls of modules likewise: most only wrap a call that is counted anyway
_TENSORS = 8  # in a list that is taken or returned likewise: each is one small inner operation
_PER_TIME_STEP = 5  # operations' worth of record in each layer of an unfused recurrent network
_RECURRENT = {"gru", "lstm", "rnn_tanh", "rnn_relu"}
_SPLITTING = {"unbind", "split"}


class TooManyOperations(Stop):
    pass


class OperationLimit(Listener):
    """Counts the same work in several ways, since each way misses some. The largest count decides."""

    follows = (Stretch.CUSTOM_UPDATE,)
    hears_reruns = True

    def __init__(self, limit: int) -> None:
        self.limit, self.first_node = limit, next_node_number()
        self.counts: dict[str, float] = defaultdict(float)

    def before_operation(self, function: Any, name: str, args: Any, kwargs: Any) -> None:
        """A call that loops inside PyTorch cannot be stopped half way, so it is judged beforehand."""
        if name in ("__get__", "_set_grad_enabled"):  # stopping the second would leave `no_grad` on
            return
        cost = 1.0
        if args and type(args[0]) in (list, tuple):
            cost += len(args[0]) // _TENSORS
        elif name in _SPLITTING:
            self._check(_most_pieces(name, args, kwargs) // _TENSORS)
        elif name in _RECURRENT and args and args[0].is_cpu:  # cuDNN's is one kernel
            self._check(rounds := _PER_TIME_STEP * _time_steps(args))
            if name != "lstm":  # oneDNN fuses most LSTMs. The nodes of the others count.
                cost += rounds
        self._add("calls", cost)

    def after_operation(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if type(result) is tuple:
            self._add("calls", len(result) // _TENSORS)

    def before_module(self, module: nn.Module, args: Any) -> None:
        self._add("modules", 1 / _MODULES)

    def before_backward(self, backward: Backward) -> None:
        self._add("nodes run", sum(bool(node.next_functions) for node in walk(backward.roots)) / _NODES)

    def before_update(self, optimizer: Optimizer, stretch: Stretch | None) -> None:
        self._add("updates", sum(len(group["params"]) for group in optimizer.param_groups) / _NODES)

    def _add(self, way: str, count: float) -> None:
        self.counts[way] += count
        self._check(max(self.counts[way], (next_node_number() - self.first_node) / _NODES))

    def _check(self, count: float) -> None:
        if count > self.limit and not isinstance(sys.exception(), TooManyOperations):  # let clean-up code run
            raise TooManyOperations(
                f"track_memory stopped at {self.limit:,} tensor operations, those inside PyTorch's own loops "
                "included, because its record grows with each one. Measure a few steps, which show the same "
                "peak, or raise max_operations."
            )


def _time_steps(args: Any) -> int:
    """Times layers and directions. The arguments are those of `torch.gru` and its kin."""
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():  # packed, with a size for each step
        steps, layers, both_ways = len(args[1]), args[5], args[8]
    else:
        steps, layers, both_ways = args[0].shape[1 if args[8] else 0], args[4], args[7]
    return steps * layers * (2 if both_ways else 1)


def _most_pieces(name: str, args: Any, kwargs: Any) -> int:
    """How many views `unbind(dim)` or `split(size, dim)` would make. Other forms are counted afterwards."""
    tensor, *options = args or [None]
    size = options.pop(0) if name == "split" and options else 1
    dim = kwargs.get("dim", options[0] if options else 0)
    plain = isinstance(tensor, Tensor) and not tensor.is_nested and type(size) is int and type(dim) is int
    return tensor.shape[dim] // max(size, 1) if plain and -tensor.dim() <= dim < tensor.dim() else 0
