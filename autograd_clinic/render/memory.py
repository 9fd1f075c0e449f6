"""Memory timelines: one colour for each kind of memory, throughout the course."""

import math
from collections.abc import Mapping

import numpy as np

from .._text import device_text, size_text
from ..memory.trace import CATEGORIES, Trace
from . import markup
from .chart import BLUE, GREEN, INK, ORANGE, PURPLE, SKY, Area, Axis, Chart, Line, Mark, Plot, Span, Style
from .display import TextAndHtml, show
from .png import Png, draw_png
from .text import trace_headline, trace_rows, trace_text

_COLOURS = dict(zip(CATEGORIES, (BLUE, PURPLE, SKY, ORANGE, GREEN, "#C8C8C8"), strict=True))
_HATCHES = dict(zip(CATEGORIES, ("", "xx", "..", "", "///", ""), strict=True))
_SHORT = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_MOST_PHASES = 9  # with more, their marks would hide the picture
_HEADROOM = 1.24  # room above the peak for its label and the phases' names
_COLUMNS = 600  # about one for each pixel
_TITLE = "Where does the memory go?"


def plot_memory(
    traces: Trace | Mapping[str, Trace], title: str = _TITLE, *, against: tuple[str, int] | None = None
) -> Png:
    """Stacked memory over time, for one trace or for several on one scale.

    `against` is a named size in bytes to mark with a line, such as a budget.
    """
    chart = memory_chart(traces, title, against=against)
    top = 70 if any(plot.title for plot in chart.plots) else 52
    legend_rows = 2 if against else 1
    return draw_png(chart, height=350, top=top, legend_columns=math.ceil(len(chart.legend) / legend_rows))


def memory_chart(
    traces: Trace | Mapping[str, Trace], title: str = _TITLE, *, against: tuple[str, int] | None = None
) -> Chart:
    """What `plot_memory` shows, for either drawer."""
    named = {"": traces} if isinstance(traces, Trace) else traces
    if not named or not all(isinstance(trace, Trace) for trace in named.values()):
        raise TypeError("plot_memory takes a trace from track_memory, or a dict from names to traces.")
    highest = max(1, against[1] if against else 0, *(trace.total_peak for trace in named.values()))
    plots = [_timeline(name, trace, highest, against) for name, trace in named.items()]
    present = {area.name for plot in plots for area in plot.areas}
    legend = [name for name in CATEGORIES if name in present] + [line.name for line in plots[0].lines]
    devices = " and ".join(dict.fromkeys(device_text(trace.device) for trace in named.values()))
    peaks = " ".join(f"{name or 'It'} peaks at {size_text(t.total_peak)}." for name, t in named.items())
    return Chart(title, f"Tensor memory, measured on {devices}", plots, legend, peaks, shared_y=True)


def unit_for(size: int) -> tuple[str, int]:
    return next(u for u in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)) if size >= u[1])


def _timeline(title: str, trace: Trace, highest: int, against: tuple[str, int] | None) -> Plot:
    unit, scale = unit_for(highest)
    times, layers = _layers(trace, scale)
    tops, end = layers.cumsum(0), times[-1]
    areas = [
        Area(name, times, top - layer, top, _COLOURS[name], _HATCHES[name])
        for name, layer, top in zip(CATEGORIES, layers, tops, strict=True)
        if layer.any()
    ]
    lines, spans = [], []
    if against:
        name, size = against
        level = np.full(2, size / scale)
        lines = [Line(f"{name}: {size_text(size)}", np.array([0, end]), level, Style(INK, 1, "dashed"))]
    if len(trace.phases) <= _MOST_PHASES:
        spans = [Span((name, _SHORT[name]), 1000 * start, 1000 * stop) for name, start, stop in trace.phases]
    at = tops[-1].argmax()
    text = f"peak {size_text(trace.total_peak)}"
    peak = Mark(text, times[at], tops[-1, at], "left" if times[at] > end / 2 else "right")
    x = Axis("time (ms)", from_zero=True, end=end)
    y = Axis(f"memory ({unit})", from_zero=True, end=_HEADROOM * highest / scale)
    return Plot(x, y, title, areas, lines, spans, [peak])


def _layers(trace: Trace, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Times in milliseconds, and one row of sizes for each category, thinned to what a picture can show."""
    seconds, sizes = trace.timeline()
    times = 1000 * np.array([0.0, *seconds])
    layers = np.array([[0, *sizes[name]] for name in CATEGORIES]) / scale
    keep = _thin(times, layers.sum(0))
    return np.append(times[keep], 1000 * trace.seconds), layers[:, [*keep, keep[-1]]]


def _thin(times: np.ndarray, totals: np.ndarray) -> list[int]:
    """The highest and the last point in each column of the picture, so that no peak is lost."""
    columns = (times / max(times[-1], 1e-9) * _COLUMNS).astype(int)
    groups = np.split(np.arange(len(times)), np.flatnonzero(np.diff(columns)) + 1)
    return sorted({int(index) for group in groups for index in (group[totals[group].argmax()], group[-1])})


def show_trace(trace: Trace) -> None:
    """How a trace displays itself: its timeline, then what is alive at the peak."""
    text = trace_text(trace)
    if trace._measurement is None:
        show(TextAndHtml(text, markup.prose(text)))
        return
    show(plot_memory(trace))
    html = f"<div>{markup.prose(trace_headline(trace))}</div>{markup.table(trace_rows(trace))}"
    show(TextAndHtml(text, html))
