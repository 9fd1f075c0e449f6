"""A panel: controls on top, and below them the result of running PyTorch with those settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import ipywidgets as widgets
import torch
from IPython.display import display

from autograd_clinic._text import shorten
from autograd_clinic.render import markup
from autograd_clinic.render.graph import Graph

from .cell_lock import CELL_LOCK, lock_while_cells_run
from .controls import Control, read

Progress = Callable[[float], None]

MOST_RUNS = 4  # that a training panel overlays; more curves are hard to tell apart
_FRAME = "1px solid #8886"
# By default the chosen button is only a shade darker than the others.
_STYLE = "<style>.clinic-panel .mod-active {font-weight:bold;box-shadow:inset 0 -3px #0072B2}</style>"


@dataclass(frozen=True)
class View:
    """A verdict in one sentence, over columns of HTML. `error` is one that the verdict explains."""

    verdict: str
    tone: markup.Tone = "neutral"
    columns: Sequence[str] = ()
    error: str = ""

    def html(self) -> str:
        columns = "".join(
            f'<div style="flex:1 1 340px;min-width:0">{column}</div>' for column in self.columns
        )
        return (
            f'<div class="clinic-view" style="line-height:1.4">'
            f"{markup.box(self.verdict, tone=self.tone, verbatim=shorten(self.error))}"
            f'<div style="display:flex;flex-wrap:wrap;gap:12px;align-items:flex-start">{columns}</div></div>'
        )


def graph_html(graph: Graph) -> str:
    return markup.svg_image(graph.svg, repr(graph))


class Panel:
    """Calls `run(**settings)` after each change, and shows the view that it returns.

    `rows` maps a caption to the controls beside it. With a `button`, `run` waits for a click, and is also
    given `progress`, a function to call with the share of the work that is done.
    """

    def __init__(
        self,
        title: str,
        rows: Mapping[str, Sequence[Control]],
        run: Callable[..., View],
        *,
        button: str | None = None,
    ) -> None:
        self._title, self._rows, self._run = title, rows, run
        self._controls = {control.name: control for row in rows.values() for control in row}
        self._inputs = {name: control.widget() for name, control in self._controls.items()}
        self._output = widgets.HTML()
        self._view = View("")
        self._failure: Exception | None = None  # a fault in the panel itself, kept for the tests
        lines = [widgets.HTML(f"{_STYLE}<b>{escape(title)}</b>")]
        for caption, row in rows.items():
            label = widgets.Label(caption, layout=widgets.Layout(flex="0 0 165px"))
            inputs = [self._inputs[control.name] for control in row]
            lines.append(widgets.HBox([label, widgets.HBox(inputs, layout={"flex_flow": "row wrap"})]))
        self._button = self._bar = None
        if button:
            self._button = widgets.Button(description=button, button_style="primary")
            self._bar = widgets.FloatProgress(0, max=1)
            self._button.on_click(self._update)
            lines.append(widgets.HBox([self._button, self._bar]))
        else:
            for widget in self._inputs.values():
                widget.observe(self._update, "value")
        layout = widgets.Layout(border=_FRAME, padding="8px 12px", max_width="900px")
        self._widget = widgets.VBox([*lines, self._output], layout=layout)
        self._widget.add_class("clinic-panel")
        self._update()

    def _update(self, _: object = None) -> None:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        with CELL_LOCK, torch.random.fork_rng(gpus), torch.enable_grad():
            settings = {name: read(self._controls[name], widget) for name, widget in self._inputs.items()}
            if self._button is not None:
                self._button.disabled = True
                settings["progress"] = self._advance
                self._advance(0)
            try:
                self._view, self._failure = self._run(**settings), None
            except KeyboardInterrupt:
                self._view = View("Interrupted. The panel is ready for another run.")
            except Exception as error:  # ipywidgets would hide it in a log
                self._failure = error
                self._view = View(
                    "The panel itself failed. Restart the kernel and run the cells again.",
                    "bad",
                    error=f"{type(error).__name__}: {error}",
                )
            finally:
                if self._button is not None:
                    self._button.disabled = False
            self._output.value = self._view.html()

    def _advance(self, share: float) -> None:
        assert self._bar is not None
        self._bar.value = round(share * 50) / 50  # a message goes to the browser only when this changes

    def _picture(self) -> str:
        """The starting state as plain HTML, from which the notebook build makes a static picture."""
        rows = "".join(
            f'<div style="display:flex;align-items:center;margin:6px 0"><span style="flex:0 0 165px">'
            f"{escape(caption)}</span><span>{''.join(control.picture() for control in row)}</span></div>"
            for caption, row in self._rows.items()
        )
        if self._button is not None:
            style = "display:inline-block;background:#1976d2;color:white;padding:5px 40px"
            rows += f'<div style="{style}">{escape(self._button.description)}</div>'
        return (
            f'<div style="border:{_FRAME};padding:8px 12px"><b>{escape(self._title)}</b> '
            f"<i>(a picture: run this cell for the live panel)</i>{rows}{self._view.html()}</div>"
        )

    def __repr__(self) -> str:
        return f"{self._title}: {self._view.verdict}"

    def _ipython_display_(self) -> None:
        if self._failure is not None:
            raise self._failure
        if os.environ.get("CLINIC_PANEL_PICTURES"):
            bundle = {"text/html": self._picture(), "text/plain": repr(self)}
            display(bundle, raw=True, metadata={"clinic_panel": True})
        else:
            lock_while_cells_run()
            display(self._widget)
