"""SVG text whose width is known beforehand, whatever fonts the reader has."""

from html import escape
from unicodedata import combining, east_asian_width

FONT = "Helvetica, Arial, sans-serif"
# Helvetica's letters by their width, in hundredths of the font's size. Arial's are the same.
_REGULAR = {22: "'ijl’", 28: " !,./:;I[\\]ft·|", 33: '()-`r{}"*', 50: "Jcksvxyz^", 58: "+<=>~×", 61: "FTZ"}
_REGULAR |= {67: "&ABEKPSVXY", 72: "CDHNRUw", 78: "GOQ", 83: "Mm", 89: "%", 94: "W", 100: "…@"}
_WIDTHS = {letter: width / 100 for width, letters in _REGULAR.items() for letter in letters}
_USUAL, _EAST_ASIAN, _BOLD = 0.56, 1.0, 1.08


def text_width(words: str, size: float = 11, bold: bool = False) -> float:
    width = sum(
        _WIDTHS.get(letter, _EAST_ASIAN if east_asian_width(letter) in "WF" else _USUAL)
        for letter in words
        if not combining(letter)
    )
    return size * width * (_BOLD if bold else 1)


def xml_text(words: str) -> str:
    """`words` as XML text, without the control characters that XML forbids."""
    return escape("".join(letter if letter.isprintable() else " " for letter in words))


def svg_text(x: float, y: float, words: str, size: float, bold: bool = False, attributes: str = "") -> str:
    """The browser squeezes any other font to `text_width`."""
    if bold:
        attributes += ' font-weight="bold"'
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" textLength="{text_width(words, size, bold):.1f}" '
        f'lengthAdjust="spacingAndGlyphs" {attributes}>{xml_text(words)}</text>'
    )
