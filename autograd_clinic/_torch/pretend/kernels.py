"""Operators that choose another kernel on CUDA than elsewhere, and so save other tensors for backward."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import _C, Tensor
from torch.library import Library

from ..._interrupts import contextmanager
from .state import CannotPredict, Machine, State, current

aten = torch.ops.aten

_ALIGNMENT = 8  # values in a row of a mask, or of a head in half precision
_WIDEST_FLASH_HEAD = 256
_AMPERE = (8, 0)
_RULES: dict[str, Callable[..., Any]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """It is given the state and the operator's general form, and then the operator's arguments."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("dropout")
def _dropout(state: State, usual: Any, x: Tensor, p: float, train: bool) -> Tensor:
    """`is_fused_kernel_acceptable` in `Dropout.cpp`: the mask has one byte for each value."""
    return aten.native_dropout(x, p, True)[0] if train and 0 < p < 1 and x.numel() else usual(x, p, train)


@_rule("linear")
def _linear(state: State, usual: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`Linear.cpp` adds the bias in place, but never under a dispatch mode."""
    if bias is None or x.dim() == 2 or x.is_contiguous():
        return usual(x, weight, bias)
    return x.matmul(weight.t()).add_(bias)


@_rule("softmax.int", "log_softmax.int")
def _softmax(state: State, usual: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`SoftMax.cpp`: from float16 to float32 there is no copy of the input."""
    if (x.dtype, dtype) != (torch.float16, torch.float32):
        return usual(x, dim, dtype)
    return (aten._log_softmax if "log" in usual.__self__.__name__ else aten._softmax)(x, dim, True)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, width: int) -> Tensor:
        output = torch.empty_like(x := x.contiguous())
        ctx.save_for_backward(x, weight, x.new_empty(x.numel() // width, dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        given = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in given)


@_rule("rms_norm")
def _rms_norm(
    state: State, usual: Any, x: Tensor, shape: list[int], weight: Any = None, eps: Any = None
) -> Tensor:
    """`layer_norm.cpp`, from torch 2.9: one kernel, which saves its input and a number for each row."""
    if state.machine.torch_version < (2, 9) or (weight is not None and weight.dtype != x.dtype):
        return usual(x, shape, weight, eps)
    return _FusedRmsNorm.apply(x, weight, math.prod(shape))


@_rule("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
def _recurrent(state: State, usual: Any, *args: Any) -> Any:
    raise CannotPredict(
        "On a GPU, cuDNN runs a recurrent layer in buffers whose size only it knows. Measure a small batch "
        "on a real GPU instead."
    )


def attention_kernel(
    machine: Machine, query: Tensor, key: Tensor, value: Tensor, has_mask: bool, is_causal: bool
) -> str:
    """`select_sdp_backend` in `sdp_utils.cpp`. Windows builds have no flash attention."""
    if not query.dim() == key.dim() == value.dim() == 4 or query.size(0) != key.size(0):
        return "math"
    if any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return "math"
    is_half, width = query.dtype in (torch.float16, torch.bfloat16), query.size(-1)
    is_ampere, is_grouped = machine.capability >= _AMPERE, query.size(1) != key.size(1)
    suits_flash = is_half and is_ampere and not has_mask and width == value.size(-1) <= _WIDEST_FLASH_HEAD
    suits_flash &= not (is_causal and query.size(2) != key.size(2))
    if suits_flash and not machine.is_windows and _C._get_flash_sdp_enabled():
        return "flash"
    step = 1 if machine.capability < (7, 0) else _ALIGNMENT if is_half else 4 if is_ampere else 1
    suits_type = query.dtype in (torch.float16, torch.float32) or (is_half and is_ampere)
    suits_heads = not is_grouped or machine.torch_version >= (2, 14)
    if suits_type and suits_heads and not width % step and not value.size(-1) % step:
        return "memory-efficient" if _C._get_mem_efficient_sdp_enabled() else "math"
    return "math"


@_rule("scaled_dot_product_attention")
def _attention(
    state: State,
    usual: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` in `attention.cpp`."""
    kernel = attention_kernel(state.machine, query, key, value, mask is not None, is_causal)
    state.assume(f"Attention takes PyTorch's {kernel} kernel.")
    if state.machine.capability >= (9, 0) and query.itemsize == 2:
        state.assume("This card may take cuDNN's attention instead, which saves the same tensors as flash.")
    if mask is not None and mask.dtype == torch.bool:  # convert_boolean_attn_mask
        mask = torch.where(mask, 0.0, query.new_full((), -math.inf))
    if kernel == "flash":
        width = query.size(-1)
        parts = [_padded(tensor) if width % _ALIGNMENT else tensor for tensor in (query, key, value)]
        output = aten._scaled_dot_product_flash_attention(*parts, dropout, is_causal, scale=scale)[0]
        return output[..., :width] if width % _ALIGNMENT else output
    if kernel == "math":
        arguments = query, key, value, mask, dropout, is_causal
        state.values.are_wanted = False  # nothing reads the causal mask, which is slow to compute
        try:
            return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
        finally:
            state.values.are_wanted = True
    if mask is not None:  # preprocess_mask
        mask = _padded(mask)[..., : mask.size(-1)] if mask.size(-1) % _ALIGNMENT else mask
        mask = mask.expand(*query.shape[:3], key.size(2))
    keeps_sums = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, keeps_sums, dropout, is_causal, scale=scale)[0]


def _padded(tensor: Tensor) -> Tensor:
    return aten.constant_pad_nd(tensor, [0, -tensor.size(-1) % _ALIGNMENT])


def _apply(rule: Callable[..., Any], usual: Any, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():
        return rule(state, usual, *args, **kwargs) if (state := current()) else usual(*args, **kwargs)


@contextmanager
def cuda_kernels() -> Iterator[None]:
    """In the dispatcher, so that calls from inside other operators and from replays follow the rules too."""
    library = Library("aten", "IMPL")
    try:
        for name, rule in _RULES.items():
            base, _, overload = name.partition(".")
            usual = getattr(getattr(aten, base), overload or "default").decompose
            library.impl(name, partial(_apply, rule, usual), "AutogradMeta")
        yield
    finally:
        library._destroy()
