"""Errors and warnings that a lesson's cell expects, shown as calm, short results."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from autograd_clinic._text import shorten
from autograd_clinic.render import markup
from autograd_clinic.render.display import TextAndHtml, show


def _box(heading: str, *paragraphs: str, tone: markup.Tone = "neutral", verbatim: str = "") -> TextAndHtml:
    text = "\n".join(filter(None, [heading, *paragraphs, verbatim]))
    return TextAndHtml(text, markup.box(heading, *paragraphs, tone=tone, verbatim=verbatim))


@contextmanager
def expect_error(words: str) -> Iterator[None]:
    """Show an error that mentions `words` as a short result. Any other error is raised as usual."""
    try:
        yield
    except Exception as error:
        message = str(error)
        if words not in message:
            raise
        # An error that crossed from another process carries a traceback; its own line says the most.
        if words not in shorten(message):
            message = next((line for line in reversed(message.splitlines()) if words in line), message)
        show(_box(f"{type(error).__name__}, as expected", verbatim=shorten(message)))
    else:
        show(_box("No error this time", f"This cell expected one that mentions “{words}”."))


@contextmanager
def allow_error(kind: type[Exception]) -> Iterator[None]:
    """Show an error of this kind as a note, and carry on: for cells whose outcome depends on your model."""
    try:
        yield
    except kind as error:
        show(_box("That did not work", str(error), tone="bad"))


@contextmanager
def expect_warning(words: str, *, quiet: bool = False) -> Iterator[None]:
    """Show a warning that mentions `words` once, as a short result, or with `quiet` not at all."""
    seen: list[str] = []
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def collect(message: Warning | str, *where: object, **more: object) -> None:
            if words in str(message):
                seen.append(str(message))
            else:
                usual(message, *where, **more)  # type: ignore[arg-type]

        warnings.showwarning = collect  # type: ignore[assignment]
        warnings.filterwarnings("always", message="(?s).*" + re.escape(words))
        yield
    if seen and not quiet:
        show(_box("PyTorch warned, and carried on", verbatim=shorten(seen[0])))
