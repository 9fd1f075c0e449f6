"""Line charts: losses, accuracies, and sizes or times against a setting."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator

from autograd_clinic._text import device_text
from autograd_clinic.data.dataset import Cifar10
from autograd_clinic.render.chart import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    Chart,
    Frame,
    label_axes,
)

from .._device import lesson_device

Series = Sequence[float] | Mapping[Any, float]

# The first line is broad and pale, so that a later one that lies exactly on it still shows.
STYLES: list[dict[str, Any]] = [
    {"color": SKY, "linewidth": 4, "marker": "o", "markersize": 7},
    {"color": VERMILION, "linewidth": 1.8, "marker": "s", "markersize": 5},
    {"color": INK, "linewidth": 1.3, "linestyle": "--", "marker": "^", "markersize": 4},
    {"color": GREEN, "linewidth": 1.8, "linestyle": "-.", "marker": "D", "markersize": 4},
    {"color": PURPLE, "linewidth": 2, "linestyle": ":", "marker": "v", "markersize": 5},
    {"color": ORANGE, "linewidth": 1.8, "linestyle": (0, (6, 2)), "marker": "P", "markersize": 5},
    {"color": BLUE, "linewidth": 1.3, "marker": "X", "markersize": 5},
    {"color": GREY, "linewidth": 1.3, "marker": "*", "markersize": 6},
]


def subtitle(device: torch.device | str | None, data: Cifar10 | str | None) -> str:
    """Where a chart's figures were measured, and on which data."""
    text = f"Measured on {device_text(torch.device(device or lesson_device()))}"
    return text if data is None else f"{text}. Data: {data if isinstance(data, str) else data.label}"


def plot_curves(
    title: str,
    charts: Mapping[str, Mapping[str, Series]],
    *,
    x: str = "step",
    data: Cifar10 | str | None = None,
    device: torch.device | str | None = None,
    smooth: int = 1,
    log: Collection[str] = (),
    from_zero: bool = False,
) -> Chart:
    """Charts side by side: `{y label: {line name: values}}`.

    Values are a list, with one value for each step, or a dict from x to y. Lists are averaged over the
    last `smooth` steps. `log` holds the labels of the axes that are logarithmic.
    """
    names = list(dict.fromkeys(name for lines in charts.values() for name in lines))
    if not names:
        raise ValueError("There is nothing to plot. Pass {y label: {line name: values}}.")
    columns = max(1, min(len(names), 800 // (7 * max(map(len, names)) + 55)))
    caption = subtitle(device, data) + (f". Mean of {smooth} steps" if smooth > 1 else "")
    frame = Frame(title, caption, len(charts), legend_rows=-(-len(names) // columns))
    legend, endings = {}, []
    for axes, (label, lines) in zip(frame.axes, charts.items(), strict=True):
        whole = True
        for name, series in lines.items():
            xs, ys = points(series, smooth)
            whole &= bool((xs % 1 == 0).all())
            style = dict(STYLES[names.index(name) % len(STYLES)])
            if len(xs) > 16:
                style["marker"] = ""
            (legend[name],) = axes.plot(xs, ys, **style)
            endings += [f"{label}, {name}: from {ys[0]:.3g} to {ys[-1]:.3g}."] if len(ys) else []
        label_axes(axes, x, label)
        axes.grid(axis="y", color="#E8E8E8")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole, steps=[1, 2, 4, 5, 10]))
        if x in log:
            axes.set_xscale("log")
        if label in log:
            axes.set_yscale("log")
            axes.tick_params(which="minor", labelsize=7)
        elif from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    frame.legend(legend, columns)
    return frame.finish(" ".join(endings))


def points(series: Series, smooth: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(series, Mapping):
        return np.array(list(series), dtype=float), np.array([float(y) for y in series.values()])
    ys = np.array([float(y) for y in series])
    xs = np.arange(1, len(ys) + 1)
    if 1 < smooth <= len(ys):
        return xs[smooth - 1 :], np.convolve(ys, np.ones(smooth) / smooth, "valid")
    return xs, ys
