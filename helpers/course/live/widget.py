"""A recorded panel as HTML: a form, the first result, and all the others, packed for `live.js`."""

import gzip
import json
import re
from base64 import b64decode, b64encode
from html import escape
from typing import Any

import numpy as np

from autograd_clinic._text import list_text

from ...panels.controls import Choice, Control, Slider, Toggle
from .recording import Recording

_PICTURE = re.compile(r"(?<=data:image/svg\+xml;base64,)([A-Za-z0-9+/=]+)")
_POINTS = re.compile(r'<polyline points="((?:\d+\.\d,\d+\.\d ?)+)"')


def live_panel(recording: Recording) -> str:
    (title, rows), plan = recording.layout, recording.plan
    if plan.runs:
        rows = {"Recorded run": [Choice("run", {name: name for name in plan.runs}, next(iter(plan.runs)))]}
        views = [({"run": name}, html) for name, (_, html) in zip(plan.runs, recording.views, strict=True)]
    else:
        views = recording.views
    controls = [control for row in rows.values() for control in row]
    values = {control.name: plan.values(control) for control in controls}

    def key(settings: dict[str, Any]) -> str:
        return ",".join(str(values[name].index(settings[name])) for name in values)

    by_key = {key(settings): html for settings, html in views}
    form = "".join(
        f'<div class="row" role="group" aria-label="{escape(caption)}"><span>{escape(caption)}</span><div>'
        f"{''.join(_control(control, values[control.name]) for control in row)}</div></div>"
        for caption, row in rows.items()
    )
    first = by_key[key({control.name: control.default for control in controls})]
    return (
        f'<form class="live" aria-label="{escape(title)}" autocomplete="off"><b>{escape(title)}</b>'
        f'<fieldset disabled>{form}</fieldset><p class="news" role="status"></p>'
        f'<div class="result">{first}</div><p class="recorded">{escape(_small_print(recording))}</p>'
        f'<script type="application/gzip">{_packed(by_key)}</script></form>'
    )


def _control(control: Control, values: list[Any]) -> str:
    if isinstance(control, Toggle):
        box = f'<input type="checkbox"{" checked" if control.default else ""}>'
        return f'<label class="control">{box} {escape(control.label)}</label>'
    name = escape(control.name)
    labels = list(control.options) if isinstance(control, Choice) else [f"{value:g}" for value in values]
    buttons = "".join(
        f'<label><input type="radio" name="{name}"{" checked" if value == control.default else ""}> '
        f"{escape(label)}</label>"
        for label, value in zip(labels, values, strict=True)
    )
    kind = "control slider" if isinstance(control, Slider) else "control"
    return f'<span class="{kind}" role="radiogroup" aria-label="{name}">{buttons}</span>'


def _small_print(recording: Recording) -> str:
    plan = recording.plan
    text = f"These {len(recording.views):,} results were recorded on {recording.machine}."
    if plan.runs:
        return f"{text} The runs were made in this order. In the notebook you can train with any settings."
    if plan.stops:
        text += " The notebook's sliders have more stops."
    if plan.slides_with:
        labels = [
            label
            for control in recording.layout.controls
            if isinstance(control, Choice) and control.name in plan.slides_with
            for label, value in control.options.items()
            if value == plan.slides_with[control.name]
        ]
        text += f" Here they move only with {list_text(labels)}."
    return text


def _packed(views: dict[str, str]) -> str:
    """A view is a list of pieces, HTML and pictures in turn. Pictures compress well only as text."""
    numbers: dict[str, int] = {}
    lists = {}
    for key, html in views.items():
        pieces = [_picture(one) if at % 2 else one for at, one in enumerate(_PICTURE.split(html))]
        lists[key] = [numbers.setdefault(piece, len(numbers)) for piece in pieces]
    text = json.dumps({"pieces": list(numbers), "views": lists}, separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def _picture(encoded: str) -> str:
    return _POINTS.sub(_moves, b64decode(encoded).decode())


def _moves(points: re.Match[str]) -> str:
    """A line as its steps across and then its steps down, in tenths, which compress to a quarter."""
    tenths = np.array(re.split("[ ,]", points[1].replace(".", "")), dtype=int).reshape(-1, 2)
    across, down = (" ".join(map(str, np.diff(axis, prepend=0))) for axis in tenths.T)
    return f'<polyline moves="{across};{down}"'
