"""The allocator's segments, and the blocks in them."""

from collections.abc import Sequence

from autograd_clinic._text import size_text
from autograd_clinic.render.chart import ORANGE
from autograd_clinic.render.png import Frame, Png, label_axes

_MIB = 2**20
_MOST_ROWS = 12


def plot_segments(title: str, segments: Sequence[Sequence[tuple[int, bool]]]) -> Png:
    """A row for each of the largest segments. Each is a list of blocks, as their size and whether in use."""
    rows = sorted(segments, key=lambda blocks: -sum(size for size, _ in blocks))[:_MOST_ROWS]
    if not rows:
        raise ValueError("There is no segment to draw. Allocate something first.")
    part = f", the largest {len(rows)} of {len(segments)}" if len(rows) < len(segments) else ""
    frame = Frame(
        title, f"Segments in a model of CUDA's allocator{part}", 1, height=150 + 30 * len(rows), left=90
    )
    axes, legend = frame.axes[0], {}
    for row, blocks in enumerate(rows):
        start = 0.0
        for size, in_use in blocks:
            style = {"color": ORANGE} if in_use else {"color": "#DDDDDD", "hatch": "//"}
            bar = axes.barh(row, size / _MIB, 0.7, left=start, edgecolor="#555555", linewidth=0.6, **style)  # type: ignore[arg-type]
            legend["allocated" if in_use else "reserved, but free"] = bar
            start += size / _MIB
    axes.set_yticks(range(len(rows)), [f"segment {row + 1}" for row in range(len(rows))])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    label_axes(axes, "MiB", "")
    frame.legend(legend, len(legend))
    free = [size for blocks in segments for size, in_use in blocks if not in_use]
    return frame.finish(
        f"{size_text(sum(free))} is free, in blocks of at most {size_text(max(free, default=0))}."
    )
