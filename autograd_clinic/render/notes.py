"""Tables and short notes that show as HTML in a notebook and as text in a terminal."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .._text import shorten, table_text
from . import markup


@dataclass(frozen=True, repr=False)
class Note:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def show(thing: object) -> None:
    """Display something from the middle of a cell, or print it where there is no notebook."""
    if getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        from IPython.display import display

        display(thing)
    else:
        print(thing)


def note(heading: str, *paragraphs: str, tone: markup.Tone = "neutral", verbatim: str = "") -> Note:
    text = "\n".join(filter(None, [heading, *paragraphs, verbatim]))
    return Note(text, markup.box(heading, *paragraphs, tone=tone, verbatim=verbatim))


def table(
    rows: Mapping[object, Mapping[str, object]] | Sequence[Mapping[str, object]], title: str = ""
) -> Note:
    """A table from a list of rows, or from a dict of named rows. Each row maps column names to values."""
    records = [{"": name, **row} for name, row in rows.items()] if isinstance(rows, Mapping) else rows
    if not records:
        raise ValueError("There is nothing to put in the table: give it at least one row.")
    columns = list(dict.fromkeys(column for record in records for column in record))
    cells = [columns, *([_cell(record.get(column, "")) for column in columns] for record in records)]
    return Note(f"{title}\n{table_text(cells)}".lstrip("\n"), markup.table(cells, title))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".") if value else "0"
    return str(value)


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
        show(note(f"{type(error).__name__}, as expected", verbatim=shorten(message)))
    else:
        show(note("No error this time", f"This cell expected one that mentions “{words}”."))


@contextmanager
def allow_error(kind: type[Exception]) -> Iterator[None]:
    """Show an error of this kind as a note, and carry on: for cells whose outcome depends on your model."""
    try:
        yield
    except kind as error:
        show(note("That did not work", str(error), tone="bad"))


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
        show(note("PyTorch warned, and carried on", verbatim=shorten(seen[0])))
