"""What all charts share: the frame, the colours, and turning a figure into a picture."""

from dataclasses import dataclass
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from . import markup

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY, INK = "#999999", "#222222"

_SHARPNESS = 1.5  # picture pixels per screen pixel


@dataclass(frozen=True, repr=False)
class Chart:
    """A finished picture. `alt` says in words what it shows."""

    png: bytes
    alt: str
    width: int

    def __repr__(self) -> str:
        return self.alt

    def html(self) -> str:
        return markup.image(self.png, "image/png", self.alt, self.width)

    def _repr_html_(self) -> str:  # JupyterLab gives a bare PNG no alt text
        return self.html()

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.png, {"width": self.width, "alt": self.alt}


class Frame:
    """A title, a subtitle, a row of axes and room for a legend. Sizes are screen pixels.

    It uses neither pyplot, which loses figures made in widget callbacks, nor automatic layout, which
    doubles the time that a chart takes.
    """

    def __init__(
        self,
        title: str,
        subtitle: str,
        columns: int = 1,
        *,
        width: int = 820,
        height: int = 330,
        left: int = 62,
        gap: int = 66,
        top: int = 58,
        legend_rows: int = 1,
    ) -> None:
        self.title, self.subtitle, self.width = title, subtitle, width
        bottom = 48 + 20 * legend_rows
        height += 20 * (legend_rows - 1)
        self.figure = Figure((width / 100, height / 100), dpi=100 * _SHARPNESS, facecolor="white")
        plain: dict[str, Any] = {"va": "top", "parse_math": False}
        size = min(10.5, 1.2 * (width - 16) / max(len(title), 1))
        self.figure.text(8 / width, 1 - 8 / height, title, size=size, weight="bold", color=INK, **plain)
        self.figure.text(8 / width, 1 - 28 / height, subtitle, size=8.5, color="#555555", **plain)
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

    def finish(self, description: str) -> Chart:
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        picture = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())  # type: ignore[arg-type]
        png = BytesIO()
        picture.convert("RGB").save(png, "png", compress_level=2)
        self.figure.clear()
        return Chart(png.getvalue(), f"{self.title} ({self.subtitle}) {description}", self.width)


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, size=9, color=INK, parse_math=False)
    axes.set_ylabel(y, size=9, color=INK, parse_math=False)
