"""The curves that a training panel has drawn so far."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autograd_clinic.render.chart import LINE_STYLES
from autograd_clinic.render.svg import draw_svg

from ..charts.curves import Series, curves_chart
from .panel import Progress

MOST_CURVES = 5  # more are hard to tell apart


class _Curve(NamedTuple):
    style: int
    losses: list[float]


class CurveLog:
    """Each setting has one curve, which keeps its look and is replaced only by a longer run."""

    def __init__(self, kept: str | None = None) -> None:
        """The curve named `kept` is never dropped."""
        self._kept = kept
        self._curves: dict[str, _Curve] = {}  # the least recently run comes first

    @property
    def losses(self) -> dict[str, list[float]]:
        return {name: curve.losses for name, curve in sorted(self._curves.items(), key=lambda c: c[1].style)}

    def add(self, name: str, losses: list[float]) -> str:
        """Returns what the learner has to be told about the chart, if anything."""
        if not losses:
            return ""
        if old := self._curves.pop(name, None):
            self._curves[name] = _Curve(old.style, max(losses, old.losses, key=len))
            return (
                "The chart keeps your longer run of these settings." if len(old.losses) > len(losses) else ""
            )
        news = ""
        if len(self._curves) == MOST_CURVES:
            del self._curves[oldest := next(other for other in self._curves if other != self._kept)]
            news = f"The chart has room for {MOST_CURVES} curves, so this one replaces “{oldest}”."
        free = set(range(MOST_CURVES)) - {curve.style for curve in self._curves.values()}
        self._curves[name] = _Curve(min(free), losses)
        return news

    def chart(self, curves: Mapping[str, Series], caption: str, x: str = "step", smooth: int = 1) -> str:
        styles = {name: LINE_STYLES[curve.style] for name, curve in self._curves.items()}
        charts = {"training loss": curves}
        return draw_svg(curves_chart("Do your settings learn?", caption, charts, x, smooth, styles=styles))


def collect(
    losses: Iterable[float], count: int, progress: Progress, part: int = 0, parts: int = 1
) -> tuple[list[float], bool]:
    """The losses so far, and whether the learner has stopped the run, which is one `part` of the work."""
    found = []
    try:
        for loss in losses:
            found.append(loss)
            progress((part + len(found) / count) / parts)
    except KeyboardInterrupt:
        return found, True
    return found, False
