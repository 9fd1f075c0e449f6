"""The controls of a panel, using only what ipywidgets 7.7 and 8 have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import ipywidgets as widgets

_PILL = "display:inline-block;padding:4px 12px;margin-right:3px;background:#eee"


@dataclass(frozen=True)
class Toggle:
    name: str
    label: str
    default: bool = False

    @property
    def values(self) -> list[Any]:
        return [False, True]

    def widget(self) -> widgets.ValueWidget:
        layout = widgets.Layout(width="auto", margin="2px 18px 2px 2px")
        return widgets.Checkbox(self.default, description=self.label, indent=False, layout=layout)

    def picture(self) -> str:
        checked = " checked" if self.default else ""
        return (
            f'<label style="margin-right:18px"><input type="checkbox"{checked}> {escape(self.label)}</label>'
        )

    def differs_from(self, value: Any) -> str:
        """A CSS selector for what the widget holds once it shows another value."""
        return "input:not(:checked)" if value else "input:checked"


@dataclass(frozen=True)
class Choice:
    name: str
    options: Mapping[str, Any]  # label -> value
    default: Any

    @property
    def values(self) -> list[Any]:
        return list(self.options.values())

    def widget(self) -> widgets.ValueWidget:
        # The widget holds only labels, since it would take a value of None for "nothing chosen".
        label = list(self.options)[self.values.index(self.default)]
        return widgets.ToggleButtons(options=list(self.options), value=label, style={"button_width": "auto"})

    def picture(self) -> str:
        chosen = ";background:#bdbdbd;font-weight:bold"
        return "".join(
            f'<span style="{_PILL}{chosen if value == self.default else ""}">{escape(label)}</span>'
            for label, value in self.options.items()
        )

    def differs_from(self, value: Any) -> str:
        return f"button.mod-active:not(:nth-of-type({self.values.index(value) + 1}))"


@dataclass(frozen=True)
class Slider:
    name: str
    stops: Sequence[float]
    default: float

    @property
    def values(self) -> list[Any]:
        """The ends and the default."""
        return sorted({self.stops[0], self.default, self.stops[-1]})

    def widget(self) -> widgets.ValueWidget:
        options = [(f"{stop:g}", stop) for stop in self.stops]
        layout = widgets.Layout(width="230px")
        return widgets.SelectionSlider(
            options=options, value=self.default, continuous_update=False, layout=layout
        )

    def picture(self) -> str:
        position = list(self.stops).index(self.default)
        return f'<input type="range" max="{len(self.stops) - 1}" value="{position}"> {self.default:g}'

    def differs_from(self, value: Any) -> str:
        others = (f'[aria-valuenow="{index}.0"]' for index, stop in enumerate(self.stops) if stop != value)
        return f":is({','.join(others)})"


Control = Toggle | Choice | Slider


def read(control: Control, widget: widgets.ValueWidget) -> Any:
    """The setting that a control's widget stands at."""
    return control.options[widget.value] if isinstance(control, Choice) else widget.value
