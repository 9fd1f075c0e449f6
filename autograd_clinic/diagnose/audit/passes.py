"""The record of one pass through a segment, and where two passes first differ."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from ..._torch.checkpoints import unobserved
from ...observe.source import Line
from ..tolerance import tolerance_for

_SAMPLE = 251  # values kept of each tensor


class Fingerprint:
    """A tensor's shape, its sum and a spread of its values: enough to notice a change, and small."""

    def __init__(self, tensor: Tensor) -> None:
        self.identity, self.dtype = id(tensor), tensor.dtype
        self.shape: tuple[int, ...] = ()
        self.values = self.total = None
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return
        with unobserved():
            self.shape = tuple(tensor.shape)
            if not (tensor.is_quantized or tensor.is_meta or tensor.is_complex()):
                try:
                    flat = tensor.reshape(-1)
                    self.values = flat[:: len(flat) // _SAMPLE | 1].clone()
                    self.total = flat.sum(dtype=torch.float32 if tensor.itemsize == 2 else None)
                except RuntimeError:  # such as a tensor inside vmap, or of a type that cannot be summed
                    self.values = self.total = None

    def matches(self, other: "Fingerprint") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        if self.values is None or other.values is None or self.total is None or other.total is None:
            return True
        if torch.equal(self.values, other.values) and torch.equal(self.total, other.total):
            return True
        if not self.dtype.is_floating_point:
            return False
        ours, theirs = (v.cpu().double().nan_to_num(0, 0, 0) for v in (self.values, other.values))
        tolerance, size = tolerance_for([self.dtype]) / 4, float(ours.square().mean().sqrt())
        allowed = tolerance * (size * np.prod(self.shape) ** 0.5 + abs(float(self.total)))
        far = abs(float(self.total) - float(other.total)) > allowed
        return not far and bool((ours - theirs).norm() <= tolerance * ours.norm())


class Named(NamedTuple):
    """A parameter among an operation's inputs."""

    name: str
    version: int


@dataclass
class Operation:
    name: str
    line: Line | None
    module: str | None
    inputs: list[Any]  # plain values, parameters, and fingerprints of tensors from outside the pass
    own_generator: bool
    outputs: list[Fingerprint] | None = None  # None if it did not return
    random: bool = False  # it drew random numbers. Noted only in hand-written segments.


@dataclass
class Pass:
    """A segment's forward pass, or one replay."""

    operations: list[Operation] = field(default_factory=list)
    modules: list[tuple[str, bool]] = field(default_factory=list)  # each call's name and training mode
    parameters: dict[str, None] = field(default_factory=dict)  # the trainable ones that it used, in order
    random_before: dict[str, object] = field(default_factory=dict)
    random_after: dict[str, object] = field(default_factory=dict)
    stamps: dict[str, Any] = field(default_factory=dict)  # of the state that it could reach when it began
    differentiated: bool = False  # it called backward or grad
    finished: bool = False  # it ran to its end
    made: list[tuple[ref[Tensor], Line | None]] = field(default_factory=list)  # with the line that made each


def random_states() -> dict[str, object]:
    """A comparable value for each global source of random numbers."""
    with unobserved():
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        ours = [state.numpy().tobytes() for state in [torch.get_rng_state(), *gpus]]
    numpy_state: Any = np.random.get_state()
    return {
        "PyTorch": hash(tuple(ours)),
        "Python's `random`": hash(random.getstate()[1]),
        "`numpy.random`": hash((numpy_state[1].tobytes(), *numpy_state[2:])),
    }


def leaves(value: object) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Fingerprint) and isinstance(theirs, Fingerprint):
        return ours.matches(theirs)
    return bool(ours == theirs) or (ours != ours and theirs != theirs)


class Divergence(NamedTuple):
    """The first operation that went differently. `inputs` is its first pair of unequal inputs, if any."""

    forward: Operation
    replay: Operation
    inputs: tuple[Any, Any] | None
    lasting: bool  # the passes did not come back together


def diverge(forward: list[Operation], replay: list[Operation]) -> Divergence | None:
    """A replay may stop early, so only the length that they share is compared."""
    pairs = list(zip(forward, replay, strict=False))
    faults = [(ours, theirs, fault) for ours, theirs in pairs if (fault := _fault(ours, theirs))]
    if not faults:
        return None
    ours, theirs, fault = faults[0]
    finished = [pair for pair in pairs if pair[0].outputs and pair[1].outputs]
    last = {id(pair[0]) for pair in [*pairs[-1:], *finished[-1:]]}
    return Divergence(ours, theirs, None if fault is True else fault, id(faults[-1][0]) in last)


def _fault(ours: Operation, theirs: Operation) -> Any:
    """False if they agree. Otherwise a pair of unequal inputs, or just True."""
    if ours.name != theirs.name:
        return True
    if len(ours.inputs) != len(theirs.inputs):
        return f"{len(ours.inputs)} values", f"{len(theirs.inputs)} values"
    for pair in zip(ours.inputs, theirs.inputs, strict=True):
        if not _same(*pair):
            return pair
    if ours.outputs is None or theirs.outputs is None:
        return False
    return len(ours.outputs) != len(theirs.outputs) or not all(map(_same, ours.outputs, theirs.outputs))
