"""Lesson 01's checks."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from autograd_clinic.memory import track_memory

from .._device import lesson_device
from ..models import Encoder, PyramidNet, sentiment_batch
from ..scenarios.backbone import Settings
from ..scenarios.gradients import Gradients, gradients, within
from .marking import TIGHT_SLACK, Wrong, check, require_gradients, require_output, require_saving

Forward = Callable[[Any, Tensor], Tensor]

# Shares of the plain step's peak, which a checkpoint on each stage or layer gets under.
_PYRAMID_TARGET, _ENCODER_TARGET = 0.7, 0.5
_CUT_OFF = (
    "A reentrant checkpoint whose input needs no gradient cuts off all that is in it, and so does `no_grad`."
)
_CUT_PATH = (
    "Either `detach` or `no_grad` cuts a path from the loss, or a replay runs other code than the forward "
    "pass did: a `lambda` made in a loop replays the loop's last layer. Pass the layer itself."
)


def _compare(
    forward: Forward, model: nn.Module, plain: nn.Module, inputs: Tensor, labels: Tensor
) -> tuple[Gradients, Gradients, int, int]:
    """Run the answer on `model` and an ordinary step on `plain`: both sets of gradients, then both peaks."""
    with track_memory(plain) as plain_trace:
        expected = plain(inputs)
        cross_entropy(expected, labels).backward()
    with track_memory(model) as trace:
        loss = cross_entropy(require_output(forward(model, inputs.clone()), expected), labels)
        if loss.requires_grad:
            loss.backward()
    return gradients(model), gradients(plain), trace.peak, plain_trace.peak


def _images() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 3, 32, 32).to(lesson_device()), torch.randint(10, (32,)).to(lesson_device())


def _pyramid_target() -> float:
    """The usual target, unless cuDNN's workspace is so large that a checkpoint on each stage misses it."""
    model = PyramidNet().to(lesson_device())
    _, _, peak, plain_peak = _compare(
        Settings(use_reentrant=False).forward, model, deepcopy(model), *_images()
    )
    return max(_PYRAMID_TARGET, TIGHT_SLACK * peak / plain_peak)


@check
def check_lean_forward(forward: Forward) -> str:
    """`forward(model, images)` must give `PyramidNet`'s gradients in at most 70% of its memory."""
    model = PyramidNet().to(lesson_device())
    found, right, peak, plain_peak = _compare(forward, model, deepcopy(model), *_images())
    require_gradients(found, right, if_missing=_CUT_OFF, if_wrong=_CUT_PATH)
    advice = "A replay rebuilds a whole segment at once, so the segments must be small."
    return require_saving(peak, plain_peak, _pyramid_target(), advice)


@check
def check_frozen_forward(forward: Forward) -> str:
    """`forward(model, images)` must freeze stage 2 and nothing else, in at most 70% of the memory."""
    model = PyramidNet().to(lesson_device())
    plain = deepcopy(model)
    plain.backbone.stage2.requires_grad_(False)
    found, right, peak, plain_peak = _compare(forward, model, plain, *_images())
    if any(value is not None for value in within("backbone.stage2", found).values()):
        raise Wrong(
            "`stage2` still gets a gradient, so it is not frozen. Assigning to a module's `requires_grad` "
            "does nothing, and detaching the neck's copy of a map leaves the path through `stage3` open."
        )
    advice = "`stage1` needs the gradient that comes back through `stage2`; `no_grad` and `detach` block it."
    require_gradients(found, right, if_missing=_CUT_OFF, if_wrong=advice)
    return "`stage2` is frozen. " + require_saving(
        peak, plain_peak, _pyramid_target(), "Checkpoint each stage as well."
    )


@check
def check_encoder_forward(forward: Forward) -> str:
    """`forward(model, ids)` must give `Encoder`'s gradients in at most half of its memory."""
    model = Encoder().to(lesson_device())
    batch = sentiment_batch(64, seed=0, device=lesson_device())
    found, right, peak, plain_peak = _compare(forward, model, deepcopy(model), *batch)
    require_gradients(found, right, if_missing=_CUT_OFF + " Word ids never need one.", if_wrong=_CUT_PATH)
    advice = "Your segments are too long: a replay rebuilds all their activations at once."
    return require_saving(peak, plain_peak, _ENCODER_TARGET, advice)
