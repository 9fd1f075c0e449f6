"""SVG text whose width is known beforehand, whatever fonts the reader has."""

from html import escape
from unicodedata import combining, east_asian_width

FONT = "Helvetica, Arial, sans-serif"
# Helvetica's letters by their width, in hundredths of the font's size. Arial's are the same.
_REGULAR = {22: "'ijl’", 28: " !,./:;I[\\]ft·|", 33: '()-`r{}"*', 50: "Jcksvxyz^", 58: "+<=>~×", 61: "FTZ"}
_REGULAR |= {67: "&ABEKPSVXY", 72: "CDHNRUw", 78: "GOQ", 83: "Mm", 89: "%", 94: "W", 100: "…@"}
_WIDTHS = {letter: width / 100 for width, letters in _REGULAR.items() for letter in letters}
_USUAL, _EAST_ASIAN, _BOLD, _MONOSPACE = 0.56, 1.0, 1.08, 0.6
_LONGEST_NAME = 44  # characters, which keeps a box narrow


def text_width(words: str, size: float = 11, bold: bool = False) -> float:
    width = sum(
        _WIDTHS.get(letter, _EAST_ASIAN if east_asian_width(letter) in "WF" else _USUAL)
        for letter in words
        if not combining(letter)
    )
    return size * width * (_BOLD if bold else 1)


def monospace_width(words: str, size: float) -> float:
    return size * sum(_EAST_ASIAN if east_asian_width(letter) in "WF" else _MONOSPACE for letter in words)


def printable(words: str) -> str:
    """`words` without the control characters that XML forbids."""
    return "".join(letter if letter.isprintable() else " " for letter in words)


def xml_text(words: str) -> str:
    return escape(printable(words))


def shorten_name(name: str) -> str:
    """A long name loses its middle."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def svg_text(x: float, y: float, words: str, size: float, bold: bool = False, attributes: str = "") -> str:
    """The browser squeezes any other font to `text_width`."""
    if bold:
        attributes += ' font-weight="bold"'
    return _fitted(x, y, words, size, text_width(words, size, bold), attributes)


def monospace_text(x: float, y: float, words: str, size: float) -> str:
    return _fitted(x, y, words, size, monospace_width(words, size), 'font-family="monospace"')


def _fitted(x: float, y: float, words: str, size: float, width: float, attributes: str) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" textLength="{width:.1f}" '
        f'lengthAdjust="spacingAndGlyphs" {attributes}>{xml_text(words)}</text>'
    )


def wrap(words: str, width: float, size: float, bold: bool = False) -> list[str]:
    """Lines of at most `width`."""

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
