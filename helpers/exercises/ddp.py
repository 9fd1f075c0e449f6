"""Lesson 02's checks. Each runs on the ranks, under a time limit and the guard against endless backward."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autograd_clinic._text import list_text, shorten, size_text
from autograd_clinic.memory import track_memory
from autograd_clinic.training.ranks import RankError, RankTimeout

from ..models.tracker import Tracker, TrackFinder, Tracks, tracker_clip
from ..scenarios.ddp import Call, clip_loss, hushed, trial, warm_ranks
from ..scenarios.gradients import gradients
from ..scenarios.tracks import Look, RunawayBackward, follow, limit_nested_backward
from .marking import Mark, Wrong, check, require_gradients, require_output

Distribute = Callable[[Tracker], Call]

_SECONDS = 30  # far more than an answer needs, so that only ranks that wait for each other reach it
_MOST = 0.5  # of the plain step's memory
_CUT_OFF = "A reentrant checkpoint cuts off what it holds when no tensor argument requires a gradient."
_REPLAY_READS = "The replay reads `tracks.embed` after the loop has changed it. Give it an object of its own."
_ADVICE = {
    "no graph": _CUT_OFF,
    "ready twice": "A reentrant checkpoint runs a backward for each frame. Use `use_reentrant=False`.",
    "graph changed": "`static_graph=True` promises the same parameters in every iteration, and they differ.",
}


def _on_ranks(judge: Callable[[Any, int, int], str], answer: Any) -> Mark:
    def mark(rank: int, world_size: int) -> Mark:
        with hushed(), limit_nested_backward():
            return check(judge)(answer, rank, world_size)

    try:
        warm_ranks().run(lambda rank, world_size: None, None)  # starting up is not the answer's time
        marks = warm_ranks().run(mark, _SECONDS)
    except RankTimeout:
        return Mark("failed", f"The ranks did not finish in {_SECONDS} s. Both must make the same calls.")
    except (RankError, TypeError) as error:
        return Mark("failed", shorten(error))
    if len({mark.status for mark in marks}) > 1:
        warm_ranks().close()  # the ranks went different ways, and may have left a collective call unmatched
    return min(marks, key=lambda mark: mark.passed)


def _require_saving(
    model: nn.Module, loss: Callable[[], Tensor], plain: Callable[[], Tensor], advice: str
) -> str:
    model.zero_grad()
    peaks = []
    for compute in loss, plain:
        with track_memory() as trace:
            compute().backward()
        peaks.append(trace.peak)
    figures = f"the peak on CPU is {size_text(peaks[0])}, {peaks[0] / peaks[1]:.0%} of the plain step's"
    if peaks[0] > _MOST * peaks[1]:
        raise Wrong(f"The gradients are right, but {figures}. The target is {_MOST:.0%}. {advice}")
    return figures


def _judge_clips(lengths: tuple[int, ...], distribute: Distribute, rank: int, world_size: int) -> str:
    def loss_of(call: Call, rank: int, iteration: int) -> Tensor:
        return clip_loss(call, tracker_clip(rank, iteration, frames=lengths[iteration], size=256))

    model = Tracker()
    plain = deepcopy(model)
    call = distribute(model)
    if not callable(call):
        raise Wrong(f"Your function returned `{type(call).__name__}`. Return the DDP wrapper.")
    frame = tracker_clip(0)[0][0]
    with torch.no_grad():
        require_output(call(frame, None), plain(frame, None), "guesses")
    outcome = trial(call, model, plain, loss_of, rank, world_size)
    if outcome.missing == [name for name, _ in model.named_children()]:
        raise Wrong("No gradient reaches the model that you were given. Wrap that one, not a copy.")
    if outcome.missing:
        raise Wrong(f"No gradient reaches {list_text([f'`{part}`' for part in outcome.missing])}. {_CUT_OFF}")
    if outcome.error:
        advice = _ADVICE.get(outcome.fault, "")
        if outcome.fault == "unfinished" and outcome.phase == "backward":
            advice = "A replay called the DDP wrapper. The checkpoint belongs inside it."
        elif outcome.fault == "unfinished":
            advice = "The iteration before left a parameter unused, and DDP was not told to look for that."
        when = f"Iteration {len(outcome.gaps) + 1} fails in {outcome.phase}"
        raise Wrong(f"{when}: “{shorten(outcome.error, 110)}” {advice}")
    if outcome.wrong:
        raise Wrong(
            f"No error, but the gradients are off by up to {max(outcome.gaps):.0%}. "
            "The ranks average them only if each frame goes through the DDP wrapper."
        )
    advice = "Checkpoint what each frame computes."
    figures = _require_saving(model, lambda: loss_of(call, rank, 0), lambda: loss_of(plain, rank, 0), advice)
    return f"Both ranks get one process's gradients in all {len(lengths)} iterations, and {figures}."


def _judge_look(look: Look, rank: int, world_size: int) -> str:
    def checked(model: TrackFinder, image: Tensor, tracks: Tracks) -> Tensor:
        with torch.no_grad():
            expected = plain(image, tracks)
        return require_output(look(model, image, tracks), expected, "new tracks")

    images = torch.randn(12, 1, 3, 32, 32)
    for constant in False, True:
        model = TrackFinder()
        plain = deepcopy(model)
        follow(TrackFinder.__call__, plain, images, constant=constant).backward()
        loss = follow(checked, model, images.clone(), constant=constant)
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:
            stale = isinstance(error, torch.utils.checkpoint.CheckpointError) or "shape" in str(error)
            advice = _REPLAY_READS if stale else "If your checkpoint is reentrant, use `use_reentrant=False`."
            if isinstance(error, RunawayBackward):
                advice += f" {_REPLAY_READS}"
            raise Wrong(f"Backward fails: “{shorten(error, 130)}” {advice}") from None
        advice = (
            "Either `detach` cuts the path to earlier frames, or the replay reads an object that has changed."
        )
        require_gradients(gradients(model), gradients(plain), if_missing=_CUT_OFF, if_wrong=advice)
    figures = _require_saving(
        model,
        lambda: follow(look, model, images, constant=True),
        lambda: follow(TrackFinder.__call__, plain, images, constant=True),
        "Checkpoint the call of the model.",
    )
    return f"The gradients are right with growing and with constant tracks, and {figures}."


def check_distribute(distribute: Distribute) -> Mark:
    """`distribute(model)` must give a `Tracker` averaged gradients on 8 frames, in half the memory."""
    return _on_ranks(partial(_judge_clips, (8, 8, 8, 8)), distribute)


def check_distribute_ragged(distribute: Distribute) -> Mark:
    """The same, when some iterations have a single frame and so leave `recall` unused."""
    return _on_ranks(partial(_judge_clips, (8, 1, 8, 3)), distribute)


def check_look(look: Look) -> Mark:
    """`look(model, image, tracks)` must be right in a loop that changes `tracks`, in half the memory."""
    return _on_ranks(_judge_look, look)
