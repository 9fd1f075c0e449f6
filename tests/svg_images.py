import re
from base64 import b64decode


def svgs_in(html):
    """The source of each SVG image in a piece of HTML."""
    return [
        b64decode(data).decode() for data in re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    ]
