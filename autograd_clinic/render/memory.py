"""Memory timelines: one colour for each kind of memory, throughout the course."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._text import device_text, size_text
from ..memory.trace import CATEGORIES, Trace
from . import markup
from .chart import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, SKY, Chart, Frame, label_axes
from .display import TextAndHtml, show
from .text import trace_headline, trace_rows, trace_text

COLOURS = dict(zip(CATEGORIES, (BLUE, PURPLE, SKY, ORANGE, GREEN, "#C8C8C8"), strict=True))
_HATCHES = dict(zip(CATEGORIES, ("", "xx", "..", "", "///", ""), strict=True))
_SHORT = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
MOST_PHASES = 9  # with more, their marks would hide the picture
_COLUMNS = 600  # about one for each pixel


def plot_memory(
    traces: Trace | Mapping[str, Trace],
    title: str = "Where does the memory go?",
    *,
    against: tuple[str, int] | None = None,
) -> Chart:
    """Stacked memory over time, for one trace or for several on one scale.

    `against` is a named size in bytes to mark with a line, such as a budget.
    """
    named = {"": traces} if isinstance(traces, Trace) else traces
    if not named or not all(isinstance(trace, Trace) for trace in named.values()):
        raise TypeError("plot_memory takes a trace from track_memory, or a dict from names to traces.")
    devices = " and ".join(dict.fromkeys(device_text(trace.device) for trace in named.values()))
    frame = Frame(
        title,
        f"Tensor memory, measured on {devices}",
        len(named),
        height=350,
        gap=22,
        top=70 if any(named) else 52,
        legend_rows=2 if against else 1,
    )
    highest = max(1, against[1] if against else 0, *(trace.total_peak for trace in named.values()))
    unit, scale = unit_for(highest)
    legend: dict[str, Any] = {}
    for axes, (name, trace) in zip(frame.axes, named.items(), strict=True):
        legend |= _draw(axes, trace, scale)
        axes.set_ylim(0, 1.24 * highest / scale)
        axes.set_title(name, size=9.5, color=INK, parse_math=False)
        label_axes(axes, "time (ms)", f"memory ({unit})" if axes is frame.axes[0] else "")
        axes.tick_params(labelleft=axes is frame.axes[0])
        if against:
            line = axes.axhline(against[1] / scale, color=INK, linestyle="--", linewidth=1)
            legend[f"{against[0]}: {size_text(against[1])}"] = line
    order = [*(name for name in CATEGORIES if name in legend), *(n for n in legend if n not in CATEGORIES)]
    frame.legend({name: legend[name] for name in order}, -(-len(order) // 2) if against else len(order))
    peaks = (f"{name or 'It'} peaks at {size_text(trace.total_peak)}." for name, trace in named.items())
    return frame.finish(" ".join(peaks))


def unit_for(size: int) -> tuple[str, int]:
    return next(u for u in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)) if size >= u[1])


def phase_label(name: str, pixels: float) -> str:
    return next((word for word in (name, _SHORT[name]) if pixels > 6.5 * len(word) + 6), "")


def layers_of(trace: Trace, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Times in milliseconds, and one row of sizes for each category, thinned to what a picture can show."""
    seconds, sizes = trace.timeline()
    times = 1000 * np.array([0.0, *seconds])
    layers = np.array([[0, *sizes[name]] for name in CATEGORIES]) / scale
    keep = _thin(times, layers.sum(0))
    return np.append(times[keep], 1000 * trace.seconds), layers[:, [*keep, keep[-1]]]


def _draw(axes: Axes, trace: Trace, scale: int) -> dict[str, Any]:
    times, layers = layers_of(trace, scale)
    tops, end = layers.cumsum(0), times[-1]
    areas = {
        name: axes.fill_between(
            times, top - layer, top, step="post", facecolor=COLOURS[name], hatch=_HATCHES[name],
            edgecolor="#FFFFFF99", linewidth=0,
        )
        for name, layer, top in zip(CATEGORIES, layers, tops, strict=True)
        if layer.any()
    }  # fmt: skip
    axes.set_xlim(0, end)
    across = axes.get_xaxis_transform()
    pixels = axes.get_position().width * 100 * axes.get_figure(root=True).get_figwidth()  # type: ignore[union-attr]
    for name, start, stop in trace.phases if len(trace.phases) <= MOST_PHASES else []:
        room = 1000 * (stop - start) / end * pixels
        axes.axvline(1000 * start, color=GREY, linewidth=0.6, linestyle=":")
        text = phase_label(name, room)
        axes.text(
            500 * (start + stop), 0.995, text, transform=across, ha="center", va="top", size=8, color="#555"
        )
    at = tops[-1].argmax()
    side = "right" if times[at] > end / 2 else "left"
    axes.plot(times[at], tops[-1, at], "v", color=INK, markersize=4)
    axes.annotate(
        f"peak {size_text(trace.total_peak)}", (times[at], tops[-1, at]), (0, 5),
        textcoords="offset points", ha=side, size=8.5, weight="bold", color=INK,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )  # fmt: skip
    return areas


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
