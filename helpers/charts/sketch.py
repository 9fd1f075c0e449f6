"""Small charts for panels, written directly as SVG: matplotlib would take most of a toggle's 300 ms."""

from collections.abc import Mapping
from html import escape

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator

from autograd_clinic._text import device_text, size_text
from autograd_clinic.data.dataset import Cifar10
from autograd_clinic.memory.trace import CATEGORIES, Trace
from autograd_clinic.render import markup
from autograd_clinic.render.chart import GREY, INK
from autograd_clinic.render.memory import COLOURS, MOST_PHASES, layers_of, phase_label, unit_for

from .curves import STYLES, Series, points, subtitle

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 56, 408, 48, 188
_DASHES = ("", "", "6 3", "8 3 2 3", "2 3", "10 3", "", "")
_HALO = 'font-weight="bold" stroke="white" stroke-width="4" paint-order="stroke"'
_STRIPES = (
    '<pattern id="stripes" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    f'<rect width="4.8" height="6" fill="{COLOURS["recomputed activations"]}"/></pattern>'
)


class _Sketch:
    def __init__(self, title: str, caption: str, xs: tuple[float, float], ys: tuple[float, float]) -> None:
        self.alt = f"{title} ({caption})"
        self.xs, self.ys = ((low, high if high > low else low + 1) for low, high in (xs, ys))
        self.parts = [_STRIPES]
        self.key_at = (8.0, _BOTTOM + 54)
        self.text(8, 18, title, 'font-size="14" font-weight="bold"')
        self.text(8, 34, caption, 'fill="#555"')

    def x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value - self.xs[0]) / (self.xs[1] - self.xs[0])

    def y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (value - self.ys[0]) / (self.ys[1] - self.ys[0])

    def text(self, x: float, y: float, text: str, style: str = 'text-anchor="middle"') -> None:
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>')

    def path(self, xs: np.ndarray | list[float], ys: np.ndarray | list[float], style: str) -> None:
        steps = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in zip(xs, ys, strict=True))
        self.parts.append(f'<polyline points="{steps}" {style}/>')

    def key(self, name: str, stroke: str) -> None:
        x, y = self.key_at
        length = 36 + 6.2 * len(name)
        if x > 8 and x + length > _WIDTH:
            x, y = 8, y + 17
        self.parts.append(f'<path d="M{x:.0f} {y - 4}h20" {stroke}/>')
        self.text(x + 25, y, name, "")
        self.key_at = (x + length, y)

    def finish(self, x_label: str, y_label: str, description: str, whole: bool = False) -> str:
        self.parts.append(f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{INK}"/>')
        for value in MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(*self.xs):
            if self.xs[0] <= value <= self.xs[1]:
                self.text(self.x(value), _BOTTOM + 15, f"{value:g}")
        for value in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(*self.ys):
            if self.ys[0] <= value <= self.ys[1]:
                self.text(_LEFT - 5, self.y(value) + 4, f"{value:.4g}", 'text-anchor="end"')
        self.text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, x_label)
        self.text(-(_TOP + _BOTTOM) / 2, 16, y_label, 'text-anchor="middle" transform="rotate(-90)"')
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{self.key_at[1] + 9}" '
            f'font-family="Arial,sans-serif" font-size="11.5" fill="{INK}">'
            f'<rect width="100%" height="100%" fill="white"/>{"".join(self.parts)}</svg>'
        )
        return markup.image(svg.encode(), "image/svg+xml", f"{self.alt} {description}")


def sketch_memory(
    trace: Trace, title: str = "Where does the memory go?", *, against: tuple[str, int] | None = None
) -> str:
    """`plot_memory` for one trace, as HTML."""
    highest = max(1, trace.total_peak, against[1] if against else 0)
    unit, scale = unit_for(highest)
    times, layers = layers_of(trace, scale)
    tops, end = layers.cumsum(0), times[-1]
    caption = f"Tensor memory, measured on {device_text(trace.device)}"
    sketch = _Sketch(title, caption, (0, end), (0, 1.3 * highest / scale))
    edge = times.repeat(2)[1:]  # each value holds until the next change
    for name, layer, top in zip(CATEGORIES, layers, tops, strict=True):
        if layer.any():
            paint = "url(#stripes)" if name == "recomputed activations" else COLOURS[name]
            upper, lower = top.repeat(2)[:-1], (top - layer).repeat(2)[:-1]
            sketch.path(np.r_[edge, edge[::-1]], np.r_[upper, lower[::-1]], f'fill="{paint}"')
            sketch.key(name, f'stroke="{paint}" stroke-width="10"')
    for name, start, stop in trace.phases if len(trace.phases) <= MOST_PHASES else []:
        sketch.path([1000 * start] * 2, list(sketch.ys), f'stroke="{GREY}" stroke-dasharray="1 3"')
        label = phase_label(name, sketch.x(1000 * stop) - sketch.x(1000 * start))
        sketch.text(sketch.x(500 * (start + stop)), _TOP + 9, label, 'text-anchor="middle" fill="#555"')
    if against:
        dashed = f'stroke="{INK}" stroke-dasharray="5 3"'
        sketch.path([0, end], [against[1] / scale] * 2, dashed)
        sketch.key(f"{against[0]}: {size_text(against[1])}", dashed)
    at, peak = tops[-1].argmax(), f"peak {size_text(trace.total_peak)}"
    label, anchor = (f"{peak} ▾", "end") if times[at] > end / 2 else (f"▾ {peak}", "start")
    x = sketch.x(times[at]) + (3 if anchor == "end" else -3)
    sketch.text(x, sketch.y(tops[-1, at]) - 3, label, f'text-anchor="{anchor}" {_HALO}')
    return sketch.finish("time (ms)", f"memory ({unit})", f"It has a {peak}.")


def sketch_curves(
    title: str,
    y: str,
    lines: Mapping[str, Series],
    *,
    x: str = "step",
    data: Cifar10 | str | None = None,
    device: torch.device | str | None = None,
    smooth: int = 1,
    from_zero: bool = False,
) -> str:
    """`plot_curves` for one chart, as HTML. Values that are not finite are left out."""
    curves = {name: points(series, smooth) for name, series in lines.items()}
    curves = {name: (xs[np.isfinite(ys)], ys[np.isfinite(ys)]) for name, (xs, ys) in curves.items()}
    all_xs, all_ys = (np.concatenate(values) for values in zip(*curves.values(), strict=True))
    if not len(all_xs):
        return markup.box(title, "There is no finite value to draw.")
    low, high = 0 if from_zero else all_ys.min(), all_ys.max()
    margin = 0.06 * (high - low)
    limits = (low if from_zero else low - margin, high + margin)
    sketch = _Sketch(title, subtitle(device, data), (all_xs.min(), all_xs.max()), limits)
    for index, (name, (xs, ys)) in enumerate(curves.items()):
        style, dashes = STYLES[index % len(STYLES)], _DASHES[index % len(STYLES)]
        stroke = f'stroke="{style["color"]}" stroke-width="{1.2 * style["linewidth"]:.1f}"'
        stroke += f' stroke-dasharray="{dashes}"' * bool(dashes)
        sketch.path(xs, ys, f'fill="none" stroke-linejoin="round" {stroke}')
        sketch.key(name, stroke)
    endings = (f"{name}: from {ys[0]:.3g} to {ys[-1]:.3g}." for name, (_, ys) in curves.items() if len(ys))
    return sketch.finish(x, y, " ".join(endings), whole=bool((all_xs % 1 == 0).all()))
