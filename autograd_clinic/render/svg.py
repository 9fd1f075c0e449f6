"""Draws a chart small, directly as SVG: matplotlib would take longer than a panel's toggle may."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from . import markup
from .chart import GREY, INK, PALE_INK, Area, Axis, Chart, Line, Mark, alt_text
from .lettering import svg_text, text_width, wrap
from .theme import svg_page

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _EDGE = 420, 56, 402, 48, 188, 8
_SIZE, _TITLE_SIZE, _ROW = 11.5, 14.0, 15
_Y_MARGIN = 0.06  # of the data's range, so that no line runs along the frame
_DASHES = {"solid": "none", "dashed": "6 3", "dashdot": "8 3 2 3", "dotted": "2 3", "long": "10 3"}
_HALO = 'stroke="white" stroke-width="4" paint-order="stroke"'
_PALE = f'fill="{PALE_INK}"'

Limits = tuple[float, float]


def draw_svg(chart: Chart) -> str:
    """An HTML image of a chart of one plot. It leaves out what is too fine for its size: grids, markers, and
    hatches other than stripes. Points that are not finite are skipped."""
    plot = chart.plots[0]
    if len(chart.plots) > 1 or plot.x.log or plot.y.log:
        raise ValueError("draw_svg draws one plot with linear axes. Use draw_png for this chart.")
    lines = [_finite(line) for line in plot.lines]
    if plot.y.end is None and not any(len(line.xs) for line in lines):
        return markup.box(chart.title, "There is no finite value to draw.")
    x_limits = _limits(plot.x, [line.xs for line in lines], 0)
    y_limits = _limits(plot.y, [line.ys for line in lines], _Y_MARGIN)
    canvas = _Canvas(x_limits, y_limits)
    strokes = {area.name: canvas.area(area) for area in plot.areas}
    for span in plot.spans:
        canvas.path([span.start, span.start], y_limits, f'stroke="{GREY}" stroke-dasharray="1 3"')
        label = span.label(canvas.x(1) - canvas.x(0))
        canvas.text(canvas.x((span.start + span.end) / 2), _TOP + 9, label, _PALE)
    strokes |= {line.name: canvas.line(line) for line in lines}
    for mark in plot.marks:
        canvas.mark(mark)
    canvas.axes(plot.x, plot.y)
    height = canvas.legend({name: strokes[name] for name in chart.legend})
    heading, extra = _heading(chart)
    content = f'<g fill="{INK}">{heading}<g transform="translate(0 {extra})">{"".join(canvas.parts)}</g></g>'
    svg = svg_page(_WIDTH, height + extra, content)
    return markup.svg_image(svg, alt_text(chart.title, chart.caption, chart.summary))


def _heading(chart: Chart) -> tuple[str, int]:
    """The title and the caption, and the height that they need beyond one line each."""
    room = _WIDTH - 2 * _EDGE
    lines = [(line, _TITLE_SIZE, True, "") for line in wrap(chart.title, room, _TITLE_SIZE, bold=True)]
    lines += [(line, _SIZE, False, _PALE) for line in wrap(chart.caption, room, _SIZE)]
    drawn = (svg_text(_EDGE, 18 + _ROW * row, *line) for row, line in enumerate(lines))
    return "".join(drawn), _ROW * max(0, len(lines) - 2)


def _finite(line: Line) -> Line:
    keep = np.isfinite(line.ys)
    return line._replace(xs=line.xs[keep], ys=line.ys[keep])


def _steps(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The corners of an edge that keeps each value until the next x, as a row of xs and a row of ys."""
    changes = np.r_[True, np.diff(ys) != 0]
    changes[-1] = True
    return np.array([xs[changes].repeat(2)[1:], ys[changes].repeat(2)[:-1]])


def _limits(axis: Axis, values: Sequence[np.ndarray], margin: float) -> Limits:
    low = 0 if axis.from_zero else np.concatenate(values).min()
    high = axis.end
    if high is None:
        high = np.concatenate(values).max()
        room = margin * (high - low)
        high += room
        if not axis.from_zero:
            low -= room
    return low, high if high > low else low + 1


def _ticks(axis: Axis, limits: Limits) -> list[float]:
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=axis.whole).tick_values(*limits)
    return [tick for tick in ticks if limits[0] <= tick <= limits[1]]


class _Canvas:
    """Collects SVG elements. `area` and `line` return the stroke that stands for them in the legend."""

    def __init__(self, xs: Limits, ys: Limits) -> None:
        self.xs, self.ys = xs, ys
        self.parts: list[str] = []

    def x(self, value: Any) -> Any:
        return _LEFT + (_RIGHT - _LEFT) * (value - self.xs[0]) / (self.xs[1] - self.xs[0])

    def y(self, value: Any) -> Any:
        return _BOTTOM - (_BOTTOM - _TOP) * (value - self.ys[0]) / (self.ys[1] - self.ys[0])

    def text(
        self, x: float, y: float, text: str, style: str = "", at: float = 0.5, bold: bool = False
    ) -> None:
        """`at` is the point of the text that stands at `x`: 0 for its start, and 1 for its end."""
        self.parts.append(svg_text(x - at * text_width(text, _SIZE, bold), y, text, _SIZE, bold, style))

    def path(self, xs: ArrayLike, ys: ArrayLike, style: str) -> None:
        points = np.c_[self.x(np.asarray(xs)), self.y(np.asarray(ys))]
        steps = " ".join(["%.1f,%.1f"] * len(points)) % tuple(points.ravel().tolist())
        self.parts.append(f'<polyline points="{steps}" {style}/>')

    def area(self, area: Area) -> str:
        paint = area.colour
        if "/" in area.hatch:
            name = f"stripes{len(self.parts)}"
            paint = f"url(#{name})"
            self.parts.append(
                f'<pattern id="{name}" width="6" height="6" patternUnits="userSpaceOnUse" '
                f'patternTransform="rotate(45)"><rect width="4.8" height="6" fill="{area.colour}"/></pattern>'
            )
        outline = np.c_[_steps(area.xs, area.upper), _steps(area.xs, area.lower)[:, ::-1]]
        self.path(outline[0], outline[1], f'fill="{paint}"')
        return f'stroke="{paint}" stroke-width="10"'

    def line(self, line: Line) -> str:
        colour, width, dashes, *_ = line.style
        stroke = f'stroke="{colour}" stroke-width="{1.2 * width:.1f}" stroke-dasharray="{_DASHES[dashes]}"'
        self.path(line.xs, line.ys, f'fill="none" stroke-linejoin="round" {stroke}')
        return stroke

    def mark(self, mark: Mark) -> None:
        x, y = self.x(mark.x), self.y(mark.y) - 3
        if mark.text_side == "left":
            self.text(x + 3, y, f"{mark.text} ▾", _HALO, at=1, bold=True)
        else:
            self.text(x - 3, y, f"▾ {mark.text}", _HALO, at=0, bold=True)

    def axes(self, x: Axis, y: Axis) -> None:
        self.parts.append(f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{INK}"/>')
        for value in _ticks(x, self.xs):
            self.text(self.x(value), _BOTTOM + 15, f"{value:g}")
        for value in _ticks(y, self.ys):
            self.text(_LEFT - 5, self.y(value) + 4, f"{value:.4g}", at=1)
        self.text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, x.label)
        self.text(-(_TOP + _BOTTOM) / 2, 16, y.label, 'transform="rotate(-90)"')

    def legend(self, strokes: dict[str, str]) -> int:
        """Draws it in as many rows as it needs, and returns the height of the whole picture."""
        x, y = float(_EDGE), _BOTTOM + 54
        for name, stroke in strokes.items():
            first, *more = wrap(name, _WIDTH - 2 * _EDGE - 25, _SIZE) or [""]
            width = _WIDTH if more else 36 + text_width(first, _SIZE)
            if x > _EDGE and x + width > _WIDTH:
                x, y = _EDGE, y + 17
            self.parts.append(f'<path d="M{x:.0f} {y - 4}h20" {stroke}/>')
            self.text(x + 25, y, first, at=0)
            for line in more:
                y += _ROW
                self.text(x + 25, y, line, at=0)
            x += width
        return y + 9
