"""Output that shows as HTML in a notebook and as text in a terminal."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class TextAndHtml:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def show(thing: object) -> None:
    """Display something from the middle of a cell, or print it where there is no notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and ipython.get_ipython():
        from IPython.display import display

        display(thing)
    else:
        print(thing)
