"""A graph that torchviz can read without harm.

torchviz reads `saved_tensors` from the node of each custom function, a reentrant checkpoint included. That
unpacks them, which reruns any checkpoint around the node, and raises once backward has freed them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def with_base(output: Tensor) -> list[Tensor]:
    """The tensors that torchviz starts from: it draws a view together with its base."""
    return [output] if output._base is None else [output, output._base]


def safe_to_read(output: Tensor, nodes: Collection[Any]) -> Tensor:
    """`output` itself, or a tensor with the same graph in which nothing is left to unpack."""
    if not any(map(_is_custom, nodes)):
        return output
    stand_ins: dict[Any, Any] = {node: type(type(node).__name__, (), {})() for node in nodes}
    for node, stand_in in stand_ins.items():
        stand_in.next_functions = [(stand_ins.get(parent), slot) for parent, slot in node.next_functions]
        if type(node).__name__ == "AccumulateGrad":
            stand_in.variable = node.variable
        elif _is_custom(node):
            stand_in.saved_tensors = _still_held(node)
    return _output(output, stand_ins)


def _is_custom(node: Any) -> bool:
    return hasattr(type(node), "saved_tensors")


def _still_held(node: Any) -> list[Tensor]:
    try:
        records = node._raw_saved_tensors
    except RuntimeError:  # backward has freed them
        return []
    return [record.data for record in records if record is not None and isinstance(record.data, Tensor)]


def _output(tensor: Tensor, stand_ins: dict[Any, Any]) -> Tensor:
    if tensor.grad_fn is None and tensor._base is None:
        return tensor
    base = None if tensor._base is None else _output(tensor._base, stand_ins)
    answers = {
        "grad_fn": stand_ins.get(tensor.grad_fn),
        "_base": base,
        "_is_view": lambda self: base is not None,
    }
    return torch.empty(tensor.shape, device="meta").as_subclass(type("Output", (Tensor,), answers))
