"""Pictures are drawn on white, and turn dark by themselves on a dark page.

A browser tells an SVG image the colour scheme of the page around it, which JupyterLab sets from its theme.
Where that is not passed on, a picture stays legible, since it brings its own background.
"""

import struct
from base64 import b64encode

from .lettering import FONT

# Inverting swaps light and dark, and half a turn of the hue gives each colour its own hue back.
_DARK = "@media (prefers-color-scheme:dark){.clinic-page{filter:invert(.93) hue-rotate(180deg)}}"


def svg_page(width: float, height: float, content: str, about: str = "") -> str:
    """A standalone SVG document. `about` holds its title and description elements."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="{FONT}" class="clinic-page" '
        f'style="max-width:100%;height:auto">{about}<style>{_DARK}</style>'
        f'<rect width="{width}" height="{height}" fill="#FFFFFF"/>{content}</svg>'
    )


def png_page(png: bytes) -> str:
    """A PNG inside such a document."""
    width, height = struct.unpack(">II", png[16:24])  # the header's first fields
    address = f"data:image/png;base64,{b64encode(png).decode()}"
    return svg_page(width, height, f'<image width="{width}" height="{height}" href="{address}"/>')
