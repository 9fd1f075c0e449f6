"""A recording of DDP as a timeline, with one lane for each part of the model."""

from dataclasses import dataclass
from itertools import groupby

from autograd_clinic.render import markup
from autograd_clinic.render.chart import BLUE, GREEN, INK, ORANGE, PALE_INK, PURPLE, VERMILION, alt_text
from autograd_clinic.render.lettering import svg_text, text_width, xml_text
from autograd_clinic.render.theme import svg_page

from ..scenarios.ddp_events import NETWORK, WRAPPER, Event, Recording

_WIDTH, _LEFT, _RIGHT, _TOP, _LANE = 820, 104, 806, 78, 24
_SIZE = 11.5
_MOST = 44  # marks that fit side by side
_LOOKS = {  # letter, colour, roundness
    "forward": ("F", ORANGE, 8),
    "replay": ("R", GREEN, 8),
    "gradient ready": ("G", PURPLE, 1),
    "all-reduce": ("A", BLUE, 1),
    "error": ("✗", VERMILION, 1),
}


@dataclass(frozen=True, repr=False)
class Timeline:
    svg: str
    alt: str

    def __repr__(self) -> str:
        return self.alt

    def _repr_svg_(self) -> str:
        return self.svg

    def html(self) -> str:
        return markup.svg_image(self.svg, self.alt)


def marks_of(recording: Recording) -> list[Event]:
    """The first iteration or, after an error, the last two. Gradients that arrive together share a mark."""
    marks: list[Event] = []
    together: set[str] = set()
    for event in recording.events:
        if event.parameter and marks and marks[-1][:3] == event[:3] and event.parameter not in together:
            together.add(event.parameter)
        else:
            marks.append(event)
            together = {event.parameter}
    last = marks[-1].iteration if recording.error else 1
    return [mark for mark in marks if last - 1 <= mark.iteration <= last]


def plot_events(recording: Recording, title: str = "What happens, in what order?") -> Timeline:
    """Draw what `record_ddp` recorded: the first iteration, or those that led to the error."""
    if not isinstance(recording, Recording):
        raise TypeError("plot_events takes one rank's recording from record_ddp, such as results[0].")
    if not recording.events:
        raise ValueError("Nothing was recorded. Call the model inside the `with record_ddp(...)` block.")
    marks = marks_of(recording)
    caption = f"Recorded on {recording.where}"
    if len(marks) > _MOST:
        caption += f". The last {_MOST} of {len(marks)} events"
        marks = marks[-_MOST:]
    lanes = [WRAPPER, *recording.parts, NETWORK]
    bottom = _TOP + _LANE * len(lanes)
    slots = len(marks) + 1 if recording.error else len(marks)  # the error has the last
    step = (_RIGHT - _LEFT) / slots
    parts = [svg_text(8, 18, title, 14, bold=True), _text(8, 34, caption, PALE_INK)]
    parts += _phases(marks, step, bottom, bool(recording.error)) + _frames(marks, step)

    heights = {lane: _TOP + _LANE * (index + 0.5) for index, lane in enumerate(lanes)}
    for lane, y in heights.items():
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#D4D4D4"/>')
        parts.append(_text(_LEFT - 8, y + 4, lane, at=1))
    points = [(_LEFT + step * (index + 0.5), heights[mark.part]) for index, mark in enumerate(marks)]
    thread = " ".join(f"{x:.1f},{y}" for x, y in points)
    parts.append(f'<polyline points="{thread}" fill="none" stroke="#999" stroke-dasharray="2 2"/>')
    parts += [_mark(mark.kind, *point) for mark, point in zip(marks, points, strict=True)]
    if recording.error:
        x = _RIGHT - step / 2
        parts.append(f'<path d="M{x:.1f} {_TOP}V{bottom}" stroke="{VERMILION}" stroke-width="2"/>')
        parts.append(_mark("error", x, points[-1][1]))

    x = _LEFT + 8
    for kind in _LOOKS:
        if kind == "error" and not recording.error:
            continue
        parts += [_mark(kind, x, bottom + 18), _text(x + 12, bottom + 22, kind)]
        x += 40 + text_width(kind, _SIZE)
    parts.append(_text(_RIGHT, bottom + 22, "events, in order →", PALE_INK, at=1))
    story = "; ".join(
        f"{kind}: {', '.join(mark.part for mark in run)}" for kind, run in groupby(marks, lambda m: m.kind)
    )
    if recording.error:
        story += "; error"
    alt = alt_text(title, caption, f"{story}.")
    return Timeline(svg_page(_WIDTH, bottom + 34, "".join(parts), f"<desc>{xml_text(alt)}</desc>"), alt)


def _phases(marks: list[Event], step: float, bottom: int, failed: bool) -> list[str]:
    """Each iteration's forward and backward, the latter shaded."""
    parts, x = [], float(_LEFT)
    for (iteration, forward), run in groupby(marks, lambda mark: (mark.iteration, mark.kind == "forward")):
        group = list(run)
        width = step * len(group)
        if failed and group[-1] is marks[-1]:
            width += step
        if not forward:
            parts.append(f'<path d="M{x:.1f} {_TOP - 34}h{width:.1f}V{bottom}H{x:.1f}z" fill="#F0F0F0"/>')
        phase = "forward" if forward else "backward"
        label = _fitting(
            width, f"iteration {iteration}: {phase}", f"iteration {iteration}", f"it. {iteration}"
        )
        parts.append(_text(x + 4, _TOP - 21, label, PALE_INK))
        x += width
    return parts


def _frames(marks: list[Event], step: float) -> list[str]:
    """A bracket over the events of each frame's forward pass, and of each frame's replay."""
    parts, x = [], float(_LEFT)
    for (_, frame), run in groupby(marks, lambda mark: (mark.kind, mark.frame)):
        width = step * len(list(run))
        if frame:
            label = _fitting(width + 8, f"frame {frame}", str(frame))
            parts.append(
                f'<path d="M{x + 3:.1f} {_TOP + 2}v-4h{width - 6:.1f}v4" fill="none" stroke="#999"/>'
            )
            parts.append(_text(x + width / 2, _TOP - 6, label, at=0.5))
        x += width
    return parts


def _fitting(width: float, *labels: str) -> str:
    return next((label for label in labels if text_width(label, _SIZE) < width - 2), "")


def _text(x: float, y: float, text: str, colour: str = INK, at: float = 0, bold: bool = False) -> str:
    """`at` is the point of the text that stands at `x`: 0 for its start, and 1 for its end."""
    return svg_text(x - at * text_width(text, _SIZE, bold), y, text, _SIZE, bold, f'fill="{colour}"')


def _mark(kind: str, x: float, y: float) -> str:
    letter, colour, roundness = _LOOKS[kind]
    ink = INK if colour in (ORANGE, PURPLE) else "white"
    return (
        f'<rect x="{x - 8:.1f}" y="{y - 8:.1f}" width="16" height="16" rx="{roundness}" fill="{colour}"/>'
        + _text(x, y + 4, letter, ink, at=0.5, bold=True)
    )
