"""Bar charts: several methods, compared on a few measures."""

from collections.abc import Mapping

import torch

from autograd_clinic.render.chart import BLUE, GREEN, INK, ORANGE, PURPLE
from autograd_clinic.render.png import Frame, Png, label_axes

from .curves import measured_on

_STYLES = [(BLUE, ""), (ORANGE, "///"), (GREEN, ".."), (PURPLE, "xx")]


def plot_bars(
    title: str,
    charts: Mapping[str, Mapping[str, Mapping[str, float]]],
    *,
    device: torch.device | str | None = None,
) -> Png:
    """Charts side by side, with one row for each method: `{measure: {bar name: {row name: value}}}`."""
    names = list(dict.fromkeys(name for bars in charts.values() for name in bars))
    rows = list(dict.fromkeys(row for bars in charts.values() for values in bars.values() for row in values))
    if not rows:
        raise ValueError("There is nothing to plot. Pass {measure: {bar name: {row name: value}}}.")
    height, left = 130 + len(rows) * (10 + 14 * len(names)), min(300, 24 + 7 * max(map(len, rows)))
    frame = Frame(title, measured_on(device, None), len(charts), height=height, left=left, gap=30)
    legend, words, thickness = {}, [], 0.8 / len(names)
    for axes, (measure, bars) in zip(frame.axes, charts.items(), strict=True):
        for name, values in bars.items():
            index = names.index(name)
            colour, hatch = _STYLES[index % len(_STYLES)]
            places = [rows.index(row) - 0.4 + (index + 0.5) * thickness for row in values]
            legend[name] = axes.barh(
                places, list(values.values()), thickness, color=colour, hatch=hatch, edgecolor="white"
            )
            axes.bar_label(legend[name], fmt="%.3g", padding=3, size=8, color=INK)
            words.append(f"{measure}, {name}: " + "; ".join(f"{r} {v:.3g}" for r, v in values.items()) + ".")
        axes.set_yticks(range(len(rows)), rows, parse_math=False)
        axes.tick_params(labelleft=axes is frame.axes[0], left=False)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.14)
        label_axes(axes, measure, "")
    frame.legend(legend, len(legend))
    return frame.finish(" ".join(words))
