"""Lesson 06's checks. They judge by plain PyTorch, and leave the diagnosis to the learner."""

import random
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from autograd_clinic._text import size_text
from autograd_clinic.memory import track_memory
from autograd_clinic.observe import CheckpointsOff, listening
from autograd_clinic.restore import preserved

from .._device import lesson_device
from ..models import Encoder, sentiment_batch
from ..scenarios.gradients import Gradients, gradients
from .marking import Wrong, check, require_gradients, require_saving

Batches = list[tuple[Tensor, Tensor]]


def _measure(model: nn.Module, work: Callable[[], Any]) -> tuple[Any, Gradients, int]:
    model.zero_grad()
    with track_memory(model) as trace:
        result = work()
    return result, gradients(model), trace.peak


@check
def check_first_patient(forward: Callable[[Any, Tensor], Tensor]) -> str:
    """`forward(model, ids)` must stay random, and match itself without checkpoints in half the memory."""
    model = Encoder().to(lesson_device())
    ids, labels = sentiment_batch(64, seed=0, device=lesson_device())

    def step(seed: int) -> float:
        random.seed(seed)
        torch.manual_seed(seed)
        logits = forward(model, ids)
        if not isinstance(logits, Tensor) or logits.shape != (len(ids), 2):
            raise Wrong("Return the head's logits, as `first_patient` does.")
        (loss := cross_entropy(logits, labels)).backward()
        return loss.item()

    with preserved(model):
        loss, found, peak = _measure(model, lambda: step(0))
        with listening(CheckpointsOff()):
            _, right, plain_peak = _measure(model, lambda: step(0))
            if step(1) == loss:
                raise Wrong("The result is the same for every seed: the random scaling has gone.")
    advice = "Run `audit` on your version, and see what it says."
    require_gradients(found, right, if_missing=advice, if_wrong=advice)
    return require_saving(peak, plain_peak, 0.5, "Keep a checkpoint on each layer.")


@check
def check_second_patient(update: Callable[[Any, Tensor, Tensor], object]) -> str:
    """`update(model, ids, labels)` must leave the whole batch's gradient, clipped to 0.1."""
    model = Encoder().to(lesson_device())
    ids, labels = sentiment_batch(64, seed=0, device=lesson_device())

    def whole() -> None:
        cross_entropy(model(ids), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    _, right, plain_peak = _measure(model, whole)
    _, found, peak = _measure(model, lambda: update(model, ids, labels))
    advice = "Run `compare` on your version, and see what it says."
    require_gradients(found, right, if_missing="Call backward.", if_wrong=advice)
    return require_saving(
        peak, plain_peak, 0.5, "Call backward on each micro-batch before the next one runs."
    )


def _train(model: nn.Module, batches: Batches) -> float:
    optimizer, confidence = torch.optim.SGD(model.parameters(), lr=0.01), 0.5
    for ids, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(ids), labels).backward()
        optimizer.step()
        confidence = 0.9 * confidence + 0.1 * model(ids).softmax(1).amax(1).mean().item()
    return confidence


@check
def check_third_patient(loop: Callable[[Any, Batches], Any]) -> str:
    """`loop(model, batches)` must train as before and return the same average, without growing."""
    model = Encoder(layers=2).to(lesson_device())
    plain = deepcopy(model)
    batches = [sentiment_batch(8, seed=seed, device=lesson_device()) for seed in range(8)]
    expected, right, level = _measure(plain, lambda: _train(plain, batches))
    result, found, peak = _measure(model, lambda: loop(model, batches))
    advice = "The training itself must stay as it was."
    require_gradients(found, right, if_missing=advice, if_wrong=advice)
    if not isinstance(result, float | Tensor) or abs(float(result) - expected) > 1e-4:
        raise Wrong(f"Return the same running average as before, which is {expected:.4f} for these batches.")
    if peak > 1.5 * level:
        raise Wrong(
            f"The peak is {size_text(peak)}, where a level loop needs {size_text(level)}. Something still "
            "outlives its step: put `watch` around your version."
        )
    return f"The gradients and the average are unchanged, and the peak stays at {size_text(peak)}."
