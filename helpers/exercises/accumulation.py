"""Lesson 04's checks."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from autograd_clinic._text import device_text, size_text
from autograd_clinic.memory import track_memory
from autograd_clinic.training.accumulation import accumulate

from .._device import lesson_device
from ..models import conv_chain
from ..models.lenet import LeNet
from ..scenarios.gradients import Gradients, gradient_error, gradients
from .marking import TIGHT_SLACK, Wrong, check, require_gradients

Batches = list[tuple[Tensor, Tensor]]

_ROUNDING = 0.005  # kernels differ with the batch size, and rounding can tip a ReLU
_ONE_GRAPH = 1.25  # of the solution's peak: room for other details, but not for a second graph
_BOTH_TRICKS = 0.75  # of one image's plain peak, which takes checkpoints as well as micro-batches
_NO_BACKWARD = "Call `backward()` inside your function, and leave the gradients in `.grad`."


def _measure(step: Callable[[Any, Any], object], model: nn.Module, inputs: object) -> tuple[Gradients, int]:
    """The gradients and the peak of `step`, on a copy of the model."""
    model = deepcopy(model)
    with track_memory(model) as trace:
        step(model, inputs)
    return gradients(model), trace.peak


def _wrong_factor(found: Gradients, right: Gradients) -> float | None:
    """The number by which `found` is too large, if that is all that is wrong with it."""
    factor = _norm(found) / _norm(right)
    scaled = {name: None if value is None else value * factor for name, value in right.items()}
    return factor if factor and gradient_error(found, scaled) < _ROUNDING else None


def _require_close(found: Gradients, right: Gradients, *, if_missing: str, if_wrong: str) -> None:
    if any(value is None for value in found.values()) or not gradient_error(found, right) < _ROUNDING:
        require_gradients(found, right, if_missing=if_missing, if_wrong=if_wrong)


def _norm(found: Gradients) -> float:
    return sum(float(value.square().sum()) for value in found.values() if value is not None) ** 0.5


def _require_budget(peak: int, budget: float, large_peak: int, advice: str) -> str:
    figures = (
        f"the peak on {device_text(lesson_device())} is {size_text(peak)}, "
        f"compared with the large batch's {size_text(large_peak)}"
    )
    if peak > budget:
        raise Wrong(f"The gradients are right, but {figures}. The target is {size_text(budget)}. {advice}")
    return f"The gradients equal the large batch's, and {figures}."


def _weighted(net: nn.Module, batches: Batches) -> None:
    count = sum(len(labels) for _, labels in batches)
    for images, labels in batches:
        (cross_entropy(net(images), labels, reduction="sum") / count).backward()


@check
def check_ragged_backward(backward: Callable[[nn.Module, Batches], object]) -> str:
    """`backward(net, batches)` must give the joined batch's gradients, with one graph alive at a time."""
    device = lesson_device()
    net, sizes = LeNet().to(device), [24, 24, 9, 24, 24, 24, 2]
    images, labels = (
        torch.randn(sum(sizes), 3, 32, 32).to(device),
        torch.randint(10, (sum(sizes),)).to(device),
    )
    batches = list(zip(images.split(sizes), labels.split(sizes), strict=True))
    right, large_peak = _measure(_weighted, net, [(images, labels)])
    found, peak = _measure(backward, net, batches)

    def mean_of_means(net: nn.Module, batches: Batches) -> None:
        for images, labels in batches:
            (cross_entropy(net(images), labels) / len(batches)).backward()

    advice = "Every image must count once: leave out no micro-batch, and call no `zero_grad()` between them."
    if factor := _wrong_factor(found, right):
        advice = f"They are {factor:.3g} times the right size. Divide each sum by the number of all images."
    elif _wrong_factor(found, _measure(mean_of_means, net, batches)[0]):
        advice = "You weight all micro-batches alike, but they differ in size. Weight each by its images."
    _require_close(found, right, if_missing=_NO_BACKWARD, if_wrong=advice)
    budget = _ONE_GRAPH * _measure(_weighted, net, batches)[1]
    advice = "A graph lives until its backward: call it once for each micro-batch, without `retain_graph`."
    return _require_budget(peak, budget, large_peak, advice)


@check
def check_weighted_loss(loss_fn: Callable[[Tensor, Tensor, Tensor], Any]) -> str:
    """`loss_fn(logits, targets, weights)` must give `accumulate` the sum and count of a weighted mean."""
    device = lesson_device()
    model = nn.Linear(8, 4).to(device)
    words, targets = torch.randn(4, 12, 8).to(device), torch.randint(4, (4, 12)).to(device)
    weights = torch.tensor([0.2, 1.0, 3.0, 7.0], device=device)
    for row, length in zip(targets, (12, 3, 0, 7), strict=True):
        row[length:] = -100
    real = targets[targets != -100]

    def large(model: nn.Module, _: object) -> None:
        cross_entropy(model(words.flatten(0, 1)), targets.flatten(), weights).backward()

    def answer(model: nn.Module, batches: Batches) -> None:
        accumulate(model, batches, lambda b: loss_fn(model(b[0]), b[1].clone(), weights.clone()))

    right, _ = _measure(large, model, None)
    try:
        found, _ = _measure(answer, model, list(zip(words, targets, strict=True)))
    except IndexError as error:
        raise Wrong(
            f"An index is out of range ({error}). Padding, -100, is no class: leave it out."
        ) from None
    if not all(value is None or value.isfinite().all() for value in found.values()):
        raise Wrong("The gradients are not finite. One micro-batch is all padding, and has no mean: sum it.")
    advice = 'The loss must be a sum, with the weights in it: pass `weight=weights, reduction="sum"`.'
    if factor := _wrong_factor(found, right):
        count = float(weights[real].sum()) / factor
        counted = {len(real): "the real tokens", targets.numel(): "all tokens, padding included"}
        advice = (
            f"Your counts add up to {count:.3g}, which is not the right total"
            if round(count, 2) not in counted
            else f"Your counts add up to {count:.0f}: {counted[round(count)]}"
        ) + ". A weighted mean divides by the sum of the real targets' weights."
    _require_close(found, right, if_missing="Compute the loss from `logits`.", if_wrong=advice)
    return "The gradients equal the large batch's, even with a micro-batch that is all padding."


def _one_at_a_time(chain: nn.Sequential, images: Tensor, checkpoints: bool = False) -> None:
    for x in images.split(1):
        for block in chain:
            x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
        (x.square().mean() / len(images)).backward()


@check
def check_tight_backward(backward: Callable[[nn.Sequential, Tensor], object]) -> str:
    """`backward(chain, images)` must differentiate the mean square in less memory than one image needs."""
    chain, images = conv_chain(8).to(lesson_device()), torch.randn(3, 3, 64, 64).to(lesson_device())
    right, large_peak = _measure(lambda chain, x: chain(x).square().mean().backward(), chain, images)
    found, peak = _measure(backward, chain, images.clone())
    advice = "The loss is `chain(images).square().mean()`. Pass each block itself to `checkpoint`."
    if factor := _wrong_factor(found, right):
        advice = f"They are {factor:.3g} times the right size. Weight each part by its share of the images."
    missing = f"{_NO_BACKWARD} A reentrant checkpoint on images cuts off all that is in it."
    _require_close(found, right, if_missing=missing, if_wrong=advice)
    single = _measure(_one_at_a_time, chain, images)[1]
    lean = _measure(lambda chain, x: _one_at_a_time(chain, x, True), chain, images)[1]
    advice = "Neither trick is enough alone: take one image at a time, and checkpoint each block."
    return _require_budget(peak, max(_BOTH_TRICKS * single, TIGHT_SLACK * lean), large_peak, advice)
