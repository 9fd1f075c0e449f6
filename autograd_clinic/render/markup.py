"""Small pieces of HTML. Every function escapes the text that it is given.

Colours are translucent and text inherits its own, so that both of JupyterLab's themes can show them.
"""

import re
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import Literal

from .theme import png_page

Tone = Literal["good", "bad", "caution", "neutral"]

TONES = {
    "good": ("#009E73", "✓"),
    "bad": ("#D55E00", "✗"),
    "caution": ("#E69F00", "!"),
    "neutral": ("#0072B2", ""),
}


def prose(text: str) -> str:
    """Text in which `backticks` mark code."""
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text))


def box(heading: str, *paragraphs: str, tone: Tone = "neutral", verbatim: str = "", quote: str = "") -> str:
    """A calm, coloured note. `quote` comes before the paragraphs and `verbatim` after them, both as code."""
    colour, sign = TONES[tone]
    body = (code(quote) if quote else "") + "".join(
        f'<div style="margin-top:4px">{prose(text)}</div>' for text in paragraphs if text
    )
    return (
        f'<div style="border-left:4px solid {colour};background:{colour}1f;padding:8px 12px;margin:4px 0;'
        f'max-width:820px;line-height:1.45"><b>{f"{sign} {prose(heading)}".strip()}</b>{body}'
        f"{code(verbatim, shaded=False) if verbatim else ''}</div>"
    )


def code(text: str, *, shaded: bool = True) -> str:
    ground = "background:#8888881f;padding:6px 10px" if shaded else "background:none;padding:0"
    return (
        f'<pre style="{ground};margin:4px 0;font-size:12px;line-height:1.4;white-space:pre-wrap;'
        f'word-break:normal;overflow-wrap:anywhere">{escape(text)}</pre>'
    )


def table(rows: Sequence[Sequence[object]], caption: str = "") -> str:
    """A table whose first row is the header."""
    style = "text-align:left;padding:3px 14px 3px 6px;border-bottom:1px solid #8884;line-height:1.35"

    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="{style}">{prose(str(c))}</{tag}>' for c in cells) + "</tr>"

    return (
        (f'<div style="margin:4px 0;font-weight:bold">{prose(caption)}</div>' if caption else "")
        + '<table style="border-collapse:collapse;margin:4px 0;font-size:13px;table-layout:auto">'
        + f"<thead>{row(rows[0], 'th')}</thead>"
        + f"<tbody>{''.join(row(cells, 'td') for cells in rows[1:])}</tbody></table>"
    )


def svg_image(svg: str, alt: str, width: int | None = None) -> str:
    size = f' width="{width}"' if width else ""
    return (
        f'<img src="data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}" alt="{escape(alt)}"{size} '
        'style="max-width:100%;height:auto">'
    )


def png_image(png: bytes, alt: str, width: int | None = None) -> str:
    return svg_image(png_page(png), alt, width)
