"""Lesson 04's panels."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from autograd_clinic._text import size_text
from autograd_clinic.data.dataset import Cifar10
from autograd_clinic.render import markup
from autograd_clinic.render.memory import memory_chart
from autograd_clinic.render.svg import draw_svg

from .._device import lesson_device
from ..charts.curves import curves_chart, measured_on
from ..scenarios import accumulation
from ..scenarios.accumulation import Outcome, Settings, failure_kind
from ..scenarios.gradients import gradient_error
from .controls import Choice, Control, Slider, Toggle
from .panel import MOST_RUNS, Panel, Progress, View

_METHODS = {"one large batch": "large", "concatenate": "concatenate", "backward each": "each"}
_RESETS = {"new tensors": "new", "never": "never", "slice": "slice", "detach": "detach"}
_ROUNDING = 0.01  # after an update, rounding can tip a ReLU; the bugs are far larger
_POINTS = 16  # on a curve, each the mean of a stretch of updates, since single losses are noisy
_CAUSES = {
    "freed": "`outputs` still leads to the first update's graphs, whose saved tensors backward has freed",
    "modified": "`outputs` still leads to the first update's graphs, which saved weights that the optimizer "
    "has since changed",
}
_HISTORY = "`outputs` still leads to every earlier graph, so each update is slower and larger than the last"


def _rows(method: str, size: int, steps: tuple[int, ...] = (1, 2, 4, 8)) -> dict[str, list[Control]]:
    return {
        "Method": [Choice("method", _METHODS, method)],
        "Micro-batch size": [Slider("size", (2, 4, 8, 16), size)],
        "Steps in an update": [Slider("steps", steps, 4)],
        "Reset (concatenate only)": [Choice("reset", _RESETS, "new")],
        "Options": [
            Toggle("retain_graph", "retain_graph=True"),
            Toggle("checkpointing", "checkpoint the net"),
        ],
    }


def _failure(error: RuntimeError, settings: Settings) -> View:
    kind = failure_kind(error)
    if kind is None:
        raise error
    verdict = f"The second update fails: {_CAUSES[kind]}; reset with new tensors."
    return View(verdict, "bad", [markup.code(settings.source())], error=str(error))


def accumulation_panel() -> Panel:
    """Two updates of `LeNet`, compared with one large batch, and rerun whenever a setting changes."""
    device = lesson_device()

    @lru_cache
    def large(batch_size: int) -> Outcome:
        return accumulation.second_update(Settings("large", batch_size, 1), device)

    def run(**values: Any) -> View:
        settings = Settings(**values)
        outcome, right = accumulation.second_update(settings, device), large(settings.batch_size)
        if outcome.error is not None:
            return _failure(outcome.error, settings)
        assert outcome.trace is not None and right.trace is not None
        error = gradient_error(outcome.gradients, right.gradients)
        peak, large_peak = outcome.trace.total_peak, right.trace.total_peak
        if error > _ROUNDING:
            verdict = (
                f"No error, but the second gradient is off by {error:.0%}: its loss covers "
                f"{outcome.rows} rows instead of {settings.batch_size}, "
                "because the old ones are still in `outputs`."
            )
        elif outcome.holds_history:
            verdict = f"The gradient is right, but {_HISTORY}."
        else:
            waits = settings.method == "concatenate" and settings.steps > 1 and not settings.checkpointing
            reason = ": it saves little, because every graph waits for the one backward" if waits else ""
            verdict = (
                f"The gradient equals that of one batch of {settings.batch_size}, "
                f"with {peak / large_peak:.0%} of its peak memory{reason}."
            )
        rows = [
            ("", "your settings", "one large batch"),
            ("rows in the last loss", outcome.rows, right.rows),
            ("peak memory", size_text(peak), size_text(large_peak)),
            ("gradient error", f"{error:.1e}", "reference"),
        ]
        title = "What do two updates need?"
        chart = draw_svg(memory_chart(outcome.trace, title, against=("large batch", large_peak)))
        tone: markup.Tone = "bad" if error > _ROUNDING or outcome.holds_history else "good"
        return View(verdict, tone, [markup.code(settings.source()) + markup.table(rows), chart])

    # More steps would take a toggle past 300 ms.
    return Panel("Two updates, your settings", _rows("concatenate", 8, steps=(1, 2, 3, 4, 5)), run)


def accumulation_training_panel(data: Cifar10) -> Panel:
    """Trains `LeNet` briefly with the chosen settings, and lays the loss over that of earlier runs."""
    device = lesson_device()
    runs: dict[str, dict[int, float]] = {}

    def run(lr: float, images: int, progress: Progress, **values: Any) -> View:
        settings = Settings(**values)
        code, updates = markup.code(settings.source()), max(3, images // settings.batch_size)
        try:
            losses = accumulation.train(settings, lr, data.train, updates, device, progress)
        except RuntimeError as error:
            return _failure(error, settings)
        if len(losses) < updates:
            return View(f"Stopped after {len(losses)} updates: {_HISTORY}.", "bad", [code])
        stretches = np.array_split(losses, min(_POINTS, updates))
        seen = np.cumsum([len(stretch) for stretch in stretches]) * settings.batch_size
        name = _name(settings, lr)
        runs.pop(name, None)
        runs[name] = {int(x): float(stretch.mean()) for x, stretch in zip(seen, stretches, strict=True)}
        if len(runs) > MOST_RUNS:
            del runs[next(iter(runs))]
        curves, caption = {"training loss": runs}, measured_on(device, data)
        chart = draw_svg(curves_chart("Do your settings learn?", caption, curves, x="images seen"))
        last = stretches[-1].mean()
        if not math.isfinite(last):
            return View("The loss is no longer a finite number: lower the rate.", "bad", [code, chart])
        verdict = (
            f"After {updates} updates of {settings.batch_size} images at rate {lr:g}, the loss is "
            f"{last:.2f}; guessing scores {math.log(10):.2f}."
        )
        return View(verdict, "neutral", [code, chart])

    rows = _rows("each", 8) | {
        "Learning rate": [Slider("lr", (0.001, 0.002, 0.004, 0.008, 0.016, 0.05, 0.1), 0.008)],
        "Images to train on": [Slider("images", (16, 2000, 4000, 8000, 16000, 32000), 8000)],
    }
    return Panel("Train with your settings", rows, run, button="Train")


def _name(settings: Settings, lr: float) -> str:
    method = next(label for label, value in _METHODS.items() if value == settings.method)
    words = [method, f"{settings.steps} × {settings.size}", f"rate {lr:g}"]
    if settings.method == "concatenate" and settings.reset != "new":
        words.append(settings.reset)
    if settings.retain_graph:
        words.append("retained")
    if settings.checkpointing:
        words.append("checkpoint")
    return ", ".join(words)
