"""Puts one or more pictures on a white page, with titles above and one legend below."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..lettering import FONT, text_width, xml_text
from . import svg_shapes
from .layout import Arrow, lay_out
from .picture import Kind, Picture

_MARGIN, _GAP, _ROW = 12, 28, 18
_MIN_WIDTH, _SUMMARY_BOX_WIDTH = 300, 240
_EXPLAINED = [kind for kind in Kind if kind not in (Kind.OPERATION, Kind.INPUT, Kind.LOSS)]


@dataclass(frozen=True)
class DrawnGraph:
    """One finished picture."""

    body: str
    width: float
    height: float
    kinds: frozenset[Kind]
    has_value_arrows: bool
    title: str | None
    note: str
    description: str


def draw_picture(picture: Picture, title: str | None, note: str, description: str) -> DrawnGraph:
    sizes = {box: svg_shapes.box_size(box, picture.is_summary) for box in picture.boxes}
    for frame in picture.frames:
        width, height = sizes[frame.boxes[0]]
        sizes[frame.boxes[0]] = max(width, svg_shapes.frame_width(frame)), height
    if picture.is_summary and len(sizes) > 1:
        widest = max(_SUMMARY_BOX_WIDTH, *(width for width, _ in sizes.values()))
        layout = lay_out(
            picture,
            {box: (widest, height) for box, (_, height) in sizes.items()},
            set(pairwise(picture.boxes)),
        )
        if layout.width > 2 * widest:  # boxes stand side by side, so each takes only what it needs
            layout = lay_out(picture, sizes, ())
    else:
        inner = {head for tail, head in picture.arrows if tail.kind is Kind.OPERATION}
        layout = lay_out(picture, sizes, {pair for pair in picture.arrows if pair[0] in inner})
    body = [
        *(svg_shapes.rectangle(Kind.REGION, place) for place in layout.frames.values()),
        *map(svg_shapes.draw_arrow, layout.arrows),
        *(svg_shapes.draw_box(box, place, picture.is_summary) for box, place in layout.boxes.items()),
        *(svg_shapes.draw_frame_heading(frame, place) for frame, place in layout.frames.items()),
    ]
    kinds, dotted = frozenset(picture.kinds()), "value" in picture.arrows.values()
    return DrawnGraph("\n".join(body), layout.width, layout.height, kinds, dotted, title, note, description)


def svg_document(graphs: Sequence[DrawnGraph]) -> str:
    """A standalone SVG document."""
    widths = [max(graph.width, _MIN_WIDTH if len(graphs) == 1 else 200) for graph in graphs]
    titles = [
        _wrap(graph.title or "", width, 13, bold=True) for graph, width in zip(graphs, widths, strict=True)
    ]
    notes = [_wrap(graph.note, width, 11) for graph, width in zip(graphs, widths, strict=True)]
    top = _MARGIN + 6 + _ROW * max(map(len, titles))
    bottom = top + max(graph.height + 15 * len(note) for graph, note in zip(graphs, notes, strict=True)) + 12
    drawn: list[str] = []
    x = float(_MARGIN)
    for graph, width, title, note in zip(graphs, widths, titles, notes, strict=True):
        if drawn:
            drawn.append(f'<path d="M{x - _GAP / 2:.1f} {_MARGIN}V{bottom:.1f}" stroke="#DDDDDD"/>')
        drawn += [
            svg_shapes.text(x, _MARGIN + 11 + _ROW * row, line, 13, bold=True)
            for row, line in enumerate(title)
        ]
        drawn.append(f'<g transform="translate({x + (width - graph.width) / 2:.1f} {top})">{graph.body}</g>')
        drawn += [
            svg_shapes.text(x, top + graph.height + 17 + 15 * row, line) for row, line in enumerate(note)
        ]
        x += width + _GAP
    width = round(x - _GAP + _MARGIN)
    legend, height = _legend(graphs, bottom, width)
    name = " | ".join(graph.title or "Autograd graph" for graph in graphs)
    description = " ".join(
        f"{graph.title}: {graph.description}" if graph.title else graph.description for graph in graphs
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" font-family="{FONT}" '
            'style="max-width:100%;height:auto">',
            f"<title>{xml_text(name)}</title><desc>{xml_text(description)}</desc>",
            f'<rect width="{width}" height="{height}" fill="#FFFFFF"/>',
            *drawn,
            f'<g class="legend">{legend}</g></svg>',
        ]
    )


def _wrap(words: str, width: float, size: int, bold: bool = False) -> list[str]:
    def fits(line: str) -> bool:
        return text_width(line, size, bold) <= width

    lines: list[str] = []
    for word in words.split():
        if lines and fits(f"{lines[-1]} {word}"):
            lines[-1] += f" {word}"
        else:
            step = len(word) if fits(word) else int(width / size / 1.1)
            lines += [word[start : start + step] for start in range(0, len(word), step)]
    return lines


def _legend(graphs: Sequence[DrawnGraph], top: float, width: int) -> tuple[str, int]:
    """The key to the looks that these graphs use, and the height of the page down to its end."""
    entries: list[tuple[Kind | None, str]] = [
        (kind, kind.value) for kind in _EXPLAINED if any(kind in graph.kinds for graph in graphs)
    ]
    if any(graph.has_value_arrows for graph in graphs):
        entries.append((None, "used, but no gradient comes back"))
    drawn = [f'<path d="M{_MARGIN} {top:.1f}H{width - _MARGIN}" stroke="#DDDDDD"/>'] if entries else []
    x, y = float(_MARGIN), top + 8
    for kind, words in entries:
        needed = 25 + text_width(words)
        if x + needed > width - _MARGIN:
            x, y = _MARGIN, y + _ROW
        if kind is None:
            curve = [(x + step, y + 6) for step in (0, 4, 8, 13)]
            drawn.append(svg_shapes.draw_arrow(Arrow("value", curve, (x + 20, y + 6))))
        else:
            drawn.append(svg_shapes.rectangle(kind, (x, y, 20, 12)))
        drawn.append(svg_shapes.text(x + 25, y + 10, words))
        x += needed + 10
    return "".join(drawn), round(y + 20 if entries else top)
