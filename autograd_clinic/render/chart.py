"""A chart as plain data, in the units of its axes. `png.draw_png` and `svg.draw_svg` draw it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY, INK, PALE_INK = "#999999", "#222222", "#555555"

_LETTER_WIDTH = 6.5  # pixels that an average letter of a label needs


class Axis(NamedTuple):
    """It covers its data, or runs `from_zero`, and then up to `end` if that is given."""

    label: str
    from_zero: bool = False
    end: float | None = None
    log: bool = False
    whole: bool = False  # ticks stand only at whole numbers
    grid: bool = False


class Style(NamedTuple):
    colour: str
    width: float
    dashes: Literal["solid", "dashed", "dashdot", "dotted", "long"] = "solid"
    marker: str = ""  # as matplotlib spells it
    marker_size: float = 0


# The first line is broad and pale, so that a later one that lies exactly on it still shows.
LINE_STYLES = [
    Style(SKY, 4, "solid", "o", 7),
    Style(VERMILION, 1.8, "solid", "s", 5),
    Style(INK, 1.3, "dashed", "^", 4),
    Style(GREEN, 1.8, "dashdot", "D", 4),
    Style(PURPLE, 2, "dotted", "v", 5),
    Style(ORANGE, 1.8, "long", "P", 5),
    Style(BLUE, 1.3, "solid", "X", 5),
    Style(GREY, 1.3, "solid", "*", 6),
]


class Line(NamedTuple):
    name: str
    xs: np.ndarray
    ys: np.ndarray
    style: Style


class Area(NamedTuple):
    """A band, whose edges keep each value until the next x."""

    name: str
    xs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    colour: str
    hatch: str  # as matplotlib spells it


class Span(NamedTuple):
    """A stretch of the x axis. `names` are what to call it, longest first."""

    names: tuple[str, ...]
    start: float
    end: float

    def label(self, pixels_per_unit: float) -> str:
        """The longest name that fits, with a letter's room to spare."""
        room = (self.end - self.start) * pixels_per_unit
        return next((name for name in self.names if _LETTER_WIDTH * (len(name) + 1) < room), "")


class Mark(NamedTuple):
    """A labelled point."""

    text: str
    x: float
    y: float
    text_side: Literal["left", "right"]


class Plot(NamedTuple):
    """One pair of axes, and what stands on them."""

    x: Axis
    y: Axis
    title: str = ""
    areas: Sequence[Area] = ()
    lines: Sequence[Line] = ()
    spans: Sequence[Span] = ()
    marks: Sequence[Mark] = ()


class Chart(NamedTuple):
    """Plots side by side. `legend` names areas and lines, and `summary` says in words what they show."""

    title: str
    caption: str
    plots: Sequence[Plot]
    legend: Sequence[str]
    summary: str
    shared_y: bool = False  # only the first plot's y axis is labelled


def alt_text(title: str, caption: str, summary: str) -> str:
    return f"{title} ({caption}) {summary}"
