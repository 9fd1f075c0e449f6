"""Lesson 01's panels."""

from functools import lru_cache
from typing import Any

from autograd_clinic._text import list_text
from autograd_clinic.data.dataset import Cifar10
from autograd_clinic.render import markup
from autograd_clinic.render.graph import draw_graph
from autograd_clinic.render.memory import memory_chart
from autograd_clinic.render.svg import draw_svg

from .._device import lesson_device
from ..charts.curves import plot_curves
from ..scenarios import backbone
from ..scenarios.backbone import PARTS, STAGES, Settings, Status
from ..scenarios.gradients import Gradients, within
from .controls import Choice, Control, Slider, Toggle
from .panel import MOST_RUNS, Panel, Progress, View, graph_html

_ROWS: dict[str, list[Control]] = {
    "Checkpoint each stage": [
        Choice("use_reentrant", {"off": None, "use_reentrant=True": True, "use_reentrant=False": False}, True)
    ],
    "Input": [Toggle("input_requires_grad", "images.requires_grad_()")],
    "Freeze": [Toggle(stage, stage) for stage in STAGES],
    "Freeze by": [Choice("method", {"flag": "flag", "no_grad": "no_grad", "detach": "detach"}, "flag")],
}
_SIGNS = {"learns": "✓", "frozen": "❄", "no gradient": "✗", "partial gradient": "✗"}
_EMPTY_REPLAY = (
    "Backward fails: a reentrant checkpoint replays a stage that runs wholly under `no_grad`, and finds "
    "nothing to differentiate; freeze by flag, or choose `use_reentrant=False`."
)


def _settings(use_reentrant: bool | None, input_requires_grad: bool, method: Any, **frozen: bool) -> Settings:
    return Settings(use_reentrant, input_requires_grad, tuple(s for s in STAGES if frozen[s]), method)


def _verdict(settings: Settings, statuses: dict[str, Status], peak: int, plain_peak: int) -> str:
    lost = [part for part, status in statuses.items() if status == "no gradient"]
    partial = [part for part, status in statuses.items() if status == "partial gradient"]
    if not lost and not partial:
        who = "Every part that is not frozen" if settings.frozen else "Every part"
        return f"{who} gets the right gradient, with {peak / plain_peak:.0%} of the plain step's peak memory."
    harm = [
        f"{list_text(parts)} {'gets' if len(parts) == 1 else 'get'} {what}"
        for parts, what in ((lost, "no gradient"), (partial, "only part of the right gradient"))
        if parts
    ]
    causes = []
    if lost:
        causes.append("a reentrant checkpoint whose input needs no gradient stays out of the graph")
    if partial:
        causes.append(f"`{settings.method}` cuts the path back through a frozen stage")
    return f"No error, but {' and '.join(harm)}, because {', and '.join(causes)}."


def checkpoint_panel() -> Panel:
    """One training step of `PyramidNet`, rerun whenever a setting changes."""
    device = lesson_device()

    @lru_cache(maxsize=16)
    def plain(settings: Settings) -> tuple[Gradients, int]:
        result = backbone.step(settings, device)
        assert result.trace is not None
        return result.gradients, result.trace.total_peak

    def run(**values: Any) -> View:
        settings = _settings(**values)
        result = backbone.step(settings, device)
        code = markup.code(settings.source())
        if result.trace is None:
            graph = draw_graph(result.loss, result.model)
            return View(_EMPTY_REPLAY, "bad", [graph_html(graph), code], error=str(result.error))
        reference, plain_peak = plain(settings.reference)
        statuses = backbone.statuses(result.gradients, reference)
        rows = [("part", "parameters with a gradient", "outcome")]
        for part, status in statuses.items():
            found = within(PARTS[part], result.gradients).values()
            count = f"{sum(value is not None for value in found)} of {len(found)}"
            rows.append((part, count, f"{_SIGNS[status]} {status}"))
        reached = {name for name, value in result.gradients.items() if value is not None}
        graph = draw_graph(result.loss, result.model, reached=reached)
        chart = draw_svg(memory_chart(result.trace, against=("plain peak", plain_peak)))
        peak = result.trace.total_peak
        return View(
            _verdict(settings, statuses, peak, plain_peak),
            "good" if set(statuses.values()) <= {"learns", "frozen"} else "bad",
            [graph_html(graph), code + markup.table(rows) + chart],
        )

    return Panel("One step, your settings", _ROWS, run)


def training_panel(data: Cifar10) -> Panel:
    """Trains `PyramidNet` briefly with the chosen settings, and lays the loss over that of earlier runs."""
    device = lesson_device()
    plain: dict[int, list[float]] = {}  # by the number of steps
    runs: dict[str, list[float]] = {}

    def run(steps: int, progress: Progress, **values: Any) -> View:
        settings = _settings(**values)
        code = markup.code(settings.source())
        share = 1.0 if steps in plain else 0.5
        try:
            losses = backbone.train(settings, data.train, steps, device, lambda done: progress(share * done))
        except RuntimeError as error:
            if not backbone.is_empty_replay(error):
                raise
            return View(_EMPTY_REPLAY, "bad", [code], error=str(error))
        if steps not in plain:
            plain[steps] = backbone.train(
                Settings(), data.train, steps, device, lambda d: progress(0.5 + d / 2)
            )
        runs.pop(_name(settings), None)
        runs[_name(settings)] = losses
        if len(runs) > MOST_RUNS:
            del runs[next(iter(runs))]
        curves = {"plain, nothing frozen": plain[steps]} | {name: run[:steps] for name, run in runs.items()}
        window = max(1, steps // 5)
        chart = plot_curves("Do your settings learn?", {"training loss": curves}, data=data, smooth=window)
        loss, plain_loss = (sum(run[-window:]) / window for run in (losses, plain[steps]))
        verdict = f"After {steps} steps the loss is {loss:.2f}; plain training reaches {plain_loss:.2f}."
        return View(verdict, "neutral", [code + chart.html()])

    rows = _ROWS | {"Steps": [Slider("steps", (5, 25, 50, 100, 200, 400), 100)]}
    return Panel("Train with your settings", rows, run, button="Train")


def _name(settings: Settings) -> str:
    words = [
        "no checkpoints" if settings.use_reentrant is None else f"use_reentrant={settings.use_reentrant}"
    ]
    if settings.input_requires_grad:
        words.append("input requires grad")
    if settings.frozen:
        words.append(f"stage {'+'.join(stage[-1] for stage in settings.frozen)} frozen by {settings.method}")
    return ", ".join(words)
