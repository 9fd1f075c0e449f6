"""Draws a formula as outlines, so that a page needs no script and no font to show it."""

import re
from html import escape

from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath

_UNITS_PER_EM = 90  # the outlines are made at size 100, and so stand a little taller than the prose
_STEPS = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
# Matplotlib knows a part of LaTeX, and these by other names.
_SPELLINGS = {
    r"\\texttt": r"\\mathtt",
    r"\\[lr]Vert": r"\\Vert",
    r"\\[Bb]igg?\(": r"\\left(",
    r"\\[Bb]igg?\)": r"\\right)",
    r"\s+": " ",
}


def formula(latex: str) -> str:
    """Inline SVG in the colour of the text. What cannot be drawn is shown as its LaTeX."""
    spelt = latex.strip()
    for pattern, spelling in _SPELLINGS.items():
        spelt = re.sub(pattern, spelling, spelt)
    try:
        path = TextPath((0, 0), f"${spelt}$", size=100, prop=FontProperties(math_fontfamily="cm"))
    except ValueError:
        return f'<code class="latex">{escape(latex)}</code>'
    outline = "".join(
        _STEPS[step] + " ".join(f"{value:.1f}" for value in points) if step in _STEPS else "Z"
        for points, step in path.iter_segments(simplify=False)
    )
    box = path.get_extents().padded(4)
    width, height, drop = (f"{size / _UNITS_PER_EM:.3f}em" for size in (box.width, box.height, box.y0))
    return (
        f'<svg role="img" aria-label="{escape(latex)}" style="width:{width};height:{height};'
        f'vertical-align:{drop}" viewBox="{box.x0:.1f} {-box.y1:.1f} {box.width:.1f} {box.height:.1f}">'
        f'<path transform="scale(1 -1)" fill="currentColor" d="{outline}"/></svg>'
    )
