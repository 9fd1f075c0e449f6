"""Lesson 05's checks. They use the small random BERT, whichever one the notebook has loaded."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autograd_clinic._text import device_text, size_text
from autograd_clinic.memory import track_memory

from .._device import lesson_device
from ..models.bert import BertClassifier, bert_batch, small_bert
from ..scenarios.bert import enabling_method, layer_runs
from ..scenarios.gradients import Gradients, gradients
from .marking import SLACK, Wrong, check, require_gradients, require_output

SetUp = Callable[[BertClassifier], object]

_EVERY_LAYER_TARGET = 0.5  # of the plain peak, which a checkpoint on each layer gets under
_ALLOWED_LAYERS = 3  # to checkpoint, as the exercise states
_BAD_REPLAY = (
    "A replay differs from its forward pass: leave `preserve_rng_state` on, so that dropout repeats."
)


@dataclass(frozen=True)
class _Step:
    logits: Tensor
    gradients: Gradients
    peak: int
    runs: list[int]


def _model() -> BertClassifier:
    return BertClassifier(small_bert()).to(lesson_device())


def _step(
    model: BertClassifier,
    forward: Callable[..., Tensor] = BertClassifier.__call__,
    plain: _Step | None = None,
) -> _Step:
    """One seeded step. With `plain`, the logits have to equal that step's."""
    batch, labels = bert_batch(8, 48, device=lesson_device())
    torch.manual_seed(0)
    with layer_runs(model.bert) as runs, track_memory(model) as trace:
        logits = forward(model, *batch)
        if plain is not None:
            require_output(logits, plain.logits)
        if logits.requires_grad:
            cross_entropy(logits, labels).backward()
    return _Step(logits.detach(), gradients(model), trace.peak, runs)


def _require_training(model: BertClassifier) -> None:
    if not all(module.training for module in model.bert.modules()):
        raise Wrong("BERT is in eval mode, where the library skips its checkpoints. Call `model.train()`.")


def _figures(answer: _Step, plain: _Step) -> str:
    return (
        f"the peak on {device_text(lesson_device())} is {size_text(answer.peak)}, "
        f"{answer.peak / plain.peak:.0%} of the plain step's {size_text(plain.peak)}"
    )


@check
def check_reentrant_bert(forward: Callable[..., Tensor]) -> str:
    """`forward(model, ids, mask, segments)` must give the plain gradients through a reentrant checkpoint."""
    model = _model()
    plain = _step(deepcopy(model))
    recording: list[bool] = []
    model.bert.encoder.register_forward_pre_hook(lambda *_: recording.append(torch.is_grad_enabled()))
    lookups: list[None] = []
    model.bert.get_input_embeddings().register_forward_pre_hook(lambda *_: lookups.append(None))
    answer = _step(model, forward, plain)
    if any(value is not None for name, value in answer.gradients.items() if name.startswith("bert.encoder")):
        advice = "Its result has to stay in the graph: do not detach it."
    else:
        advice = (
            "A reentrant checkpoint needs an argument that requires a gradient (one that the function merely "
            "refers to does not count), and it has to return a tensor or a tuple, not a `ModelOutput`."
        )
    require_gradients(answer.gradients, plain.gradients, if_missing=advice, if_wrong=_BAD_REPLAY)
    if recording != [False, True]:  # a reentrant checkpoint records only its replay
        raise Wrong("The gradients are right, but BERT's layers are not inside one reentrant checkpoint.")
    if len(lookups) > 1:
        raise Wrong(
            "That works, but the words are still looked up inside the checkpoint. Pass their vectors."
        )
    return (
        f"The gradients equal the plain model's. As one segment holds every layer, {_figures(answer, plain)}."
    )


@check
def check_adapter_training(set_up: SetUp) -> str:
    """`set_up(model)` must make a freshly loaded model train its adapters in half the plain memory."""
    model = _model().add_adapters()
    plain = _step(deepcopy(model))
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    set_up(model.eval())
    if any(parameter.requires_grad for parameter in frozen):
        raise Wrong("Some of BERT's own weights are trainable now. Only the adapters and the head may learn.")
    _require_training(model)
    answer = _step(model, plain=plain)
    advice = (
        "Leave the adapters trainable. And the embeddings are frozen, so reentrant checkpoints cut off "
        "every layer unless the library's hook is in place."
    )
    require_gradients(answer.gradients, plain.gradients, if_missing=advice, if_wrong=_BAD_REPLAY)
    if answer.peak > _EVERY_LAYER_TARGET * plain.peak:
        raise Wrong(
            f"The gradients are right, but {_figures(answer, plain)}. "
            f"The target is {_EVERY_LAYER_TARGET:.0%}. Checkpoint every layer."
        )
    return f"The adapters get the plain model's gradients, and {_figures(answer, plain)}."


@check
def check_three_layers(set_up: SetUp) -> str:
    """`set_up(model)` may checkpoint three of the six layers, and must choose three that save the most."""
    model = _model()
    plain, best = _step(deepcopy(model)), deepcopy(model)
    getattr(best.bert, enabling_method(best.bert))()
    for layer in best.bert.encoder.layer[_ALLOWED_LAYERS:]:
        layer.gradient_checkpointing = False
    target = SLACK * _step(best).peak
    set_up(model)
    _require_training(model)
    answer = _step(model, plain=plain)
    require_gradients(answer.gradients, plain.gradients, if_missing="Freeze nothing.", if_wrong=_BAD_REPLAY)
    replayed = sum(runs > 1 for runs in answer.runs)
    if replayed > _ALLOWED_LAYERS:
        raise Wrong(f"{replayed} layers are replayed, and only three may be. Turn the others' flags off.")
    if answer.peak > target:
        advice = (
            f"You checkpoint {replayed} of the three layers that you may."
            if replayed < _ALLOWED_LAYERS
            else "While a layer is replayed, every plain layer before it still holds its activations."
        )
        raise Wrong(
            f"The gradients are right, but {_figures(answer, plain)}. "
            f"The target is {target / plain.peak:.0%}. {advice}"
        )
    return f"With {replayed} layers replayed, the gradients are right and {_figures(answer, plain)}."
