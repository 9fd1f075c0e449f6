"""Draws a chart at full size with matplotlib, as a PNG."""

import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from . import markup
from .chart import GREY, INK, PALE_INK, Axis, Chart, Plot, alt_text

_SHARPNESS = 1.5  # picture pixels per screen pixel
_LONG_DASHES = (0, (6, 2))  # matplotlib has no name for them
_MOST_MARKERS = 16  # on one line; more would hide it
GRID = "#E8E8E8"


@dataclass(frozen=True, repr=False)
class Png:
    """A finished picture. `alt` says in words what it shows."""

    png: bytes
    alt: str
    width: int

    def __repr__(self) -> str:
        return self.alt

    def html(self) -> str:
        return markup.png_image(self.png, self.alt, self.width)

    def _repr_html_(self) -> str:  # JupyterLab gives a bare PNG no alt text
        return self.html()

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.png, {"width": self.width, "alt": self.alt}


def draw_png(chart: Chart, *, legend_columns: int, height: int = 330, top: int = 58) -> Png:
    """`height` is the picture's, and `top` the room above its plots, in screen pixels."""
    legend_columns = max(1, legend_columns)
    rows = max(1, math.ceil(len(chart.legend) / legend_columns))
    columns = len(chart.plots)
    gap = 22 if chart.shared_y else 66
    frame = Frame(chart.title, chart.caption, columns, height=height, gap=gap, top=top, legend_rows=rows)
    artists: dict[str, Any] = {}
    for axes, plot in zip(frame.axes, chart.plots, strict=True):
        artists |= _draw_data(axes, plot)
        _draw_axes(axes, plot)
        _draw_labels(axes, plot, axes.get_position().width * frame.width)
        if chart.shared_y and axes is not frame.axes[0]:
            axes.set_ylabel("")
            axes.tick_params(labelleft=False)
    frame.legend({name: artists[name] for name in chart.legend}, legend_columns)
    return frame.finish(chart.summary)


def _draw_data(axes: Axes, plot: Plot) -> dict[str, Any]:
    artists: dict[str, Any] = {}
    for area in plot.areas:
        artists[area.name] = axes.fill_between(
            area.xs, area.lower, area.upper, step="post", facecolor=area.colour, hatch=area.hatch,
            edgecolor="#FFFFFF99", linewidth=0,
        )  # fmt: skip
    for name, xs, ys, style in plot.lines:
        marker = style.marker if len(xs) <= _MOST_MARKERS else ""
        (artists[name],) = axes.plot(
            xs, ys, color=style.colour, linewidth=style.width, marker=marker,
            markersize=style.marker_size, linestyle=_LONG_DASHES if style.dashes == "long" else style.dashes,
        )  # fmt: skip
    return artists


def _draw_axes(axes: Axes, plot: Plot) -> None:
    axes.set_title(plot.title, size=9.5, color=INK, parse_math=False)
    label_axes(axes, plot.x.label, plot.y.label)
    if plot.y.log:
        axes.tick_params(which="minor", labelsize=7)
    if plot.x.end is None:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=plot.x.whole, steps=[1, 2, 4, 5, 10]))
    sides: dict[Any, Axis] = {"x": plot.x, "y": plot.y}
    for side, axis in sides.items():
        if axis.grid:
            axes.grid(axis=side, color=GRID)
        if axis.log:
            axes.set(**{f"{side}scale": "log"})
        elif axis.from_zero:
            fitted_end = (axes.get_xlim() if side == "x" else axes.get_ylim())[1]
            axes.set(**{f"{side}lim": (0, axis.end or 1.05 * fitted_end)})


def _draw_labels(axes: Axes, plot: Plot, pixels: float) -> None:
    left, right = axes.get_xlim()
    for span in plot.spans:
        axes.axvline(span.start, color=GREY, linewidth=0.6, linestyle=":")
        axes.text(
            (span.start + span.end) / 2, 0.995, span.label(pixels / (right - left)), size=8, color=PALE_INK,
            transform=axes.get_xaxis_transform(), ha="center", va="top",
        )  # fmt: skip
    for text, x, y, text_side in plot.marks:
        axes.plot(x, y, "v", color=INK, markersize=4)
        axes.annotate(
            text, (x, y), (0, 5), textcoords="offset points", ha="right" if text_side == "left" else "left",
            size=8.5, weight="bold", color=INK, bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        )  # fmt: skip


class Frame:
    """A title, a caption, a row of axes and room for a legend. Sizes are screen pixels.

    It uses neither pyplot, which loses figures made in widget callbacks, nor automatic layout, which
    doubles the time that a chart takes.
    """

    def __init__(
        self,
        title: str,
        caption: str,
        columns: int = 1,
        *,
        width: int = 820,
        height: int = 330,
        left: int = 62,
        gap: int = 66,
        top: int = 58,
        legend_rows: int = 1,
    ) -> None:
        self.title, self.caption, self.width = title, caption, width
        bottom = 48 + 20 * legend_rows
        height += 20 * (legend_rows - 1)
        self.figure = Figure((width / 100, height / 100), dpi=100 * _SHARPNESS, facecolor="white")
        plain: dict[str, Any] = {"va": "top", "parse_math": False}
        size = min(10.5, 1.2 * (width - 16) / max(len(title), 1))
        self.figure.text(8 / width, 1 - 8 / height, title, size=size, weight="bold", color=INK, **plain)
        self.figure.text(8 / width, 1 - 28 / height, caption, size=8.5, color=PALE_INK, **plain)
        each = (width - left - 14 - gap * (columns - 1)) / columns
        self.axes: list[Axes] = []
        for column in range(columns):
            start = left + column * (each + gap)
            box = (start / width, bottom / height, each / width, (height - top - bottom) / height)
            axes = self.figure.add_axes(box, facecolor="white")
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8.5, colors=INK)
            axes.locator_params(nbins=5)
            self.axes.append(axes)

    def legend(self, entries: dict[str, Any], columns: int) -> None:
        legend = self.figure.legend(
            entries.values(),
            entries.keys(),
            loc="lower center",
            ncols=columns,
            frameon=False,
            fontsize=8.5,
            labelcolor=INK,
            borderaxespad=0.1,
            columnspacing=1.4,
            handlelength=2.4,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)

    def finish(self, summary: str) -> Png:
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        picture = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())  # type: ignore[arg-type]
        png = BytesIO()
        picture.convert("RGB").save(png, "png", compress_level=2)
        self.figure.clear()
        return Png(png.getvalue(), alt_text(self.title, self.caption, summary), self.width)


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, size=9, color=INK, parse_math=False)
    axes.set_ylabel(y, size=9, color=INK, parse_math=False)
