"""Positions from Graphviz.

Graphviz sees only numbered, empty boxes. So no name is ever parsed as DOT, and its text engine, which
crashes on some labels and prints Fontconfig warnings, never starts.
"""

import json
import threading
from dataclasses import dataclass

from .picture import Box, Frame, Picture

Point = tuple[float, float]
Rectangle = tuple[float, float, float, float]  # left, top, width, height

_GRAPHVIZ = threading.Lock()  # it has global state, and widget callbacks may run on a second thread
_POINTS_PER_INCH = 72


@dataclass
class Arrow:
    style: str
    curve: list[Point]  # a start, then three points per cubic Bézier segment
    tip: Point


@dataclass
class Layout:
    width: float
    height: float
    boxes: dict[Box, Rectangle]
    frames: dict[Frame, Rectangle]
    arrows: list[Arrow]


def lay_out(picture: Picture, sizes: dict[Box, Point]) -> Layout:
    import pygraphviz

    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=_dot(picture, sizes))
        result = json.loads(graph.draw(format="json0", prog="dot"))
        graph.close()
    _, _, width, height = map(float, result["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)

    found = {item["name"]: item for item in result["objects"]}
    layout = Layout(width, height, {}, {}, [])
    for index, box in enumerate(picture.boxes):
        (x, y), (across, down) = point(found[f"n{index}"]["pos"]), sizes[box]
        layout.boxes[box] = (x - across / 2, y - down / 2, across, down)
    for index, frame in enumerate(picture.frames):
        left, bottom, right, top = map(float, found[f"cluster{index}"]["bb"].split(","))
        layout.frames[frame] = (left, height - top, right - left, top - bottom)
    for edge in result.get("edges", ()):
        if edge["class"] != "hidden" and "pos" in edge:
            tip, *curve = map(point, edge["pos"].split())
            layout.arrows.append(Arrow(edge["class"], curve, tip))
    return layout


def _dot(picture: Picture, sizes: dict[Box, Point]) -> str:
    names = {box: f"n{index}" for index, box in enumerate(picture.boxes)}
    lines = ['digraph { compound=true; ranksep=0.24; nodesep=0.2; node [shape=box, fixedsize=true, label=""]']
    for box, name in names.items():
        width, height = (size / _POINTS_PER_INCH for size in sizes[box])
        lines.append(f"{name} [width={width:.3f}, height={height:.3f}]")
    closed = {}
    for index, frame in enumerate(picture.frames):
        lines.append(
            f"subgraph cluster{index} {{ margin=11; {' '.join(names[box] for box in frame.boxes)} }}"
        )
        if frame.closed:
            closed |= dict.fromkeys(frame.boxes, f"cluster{index}")
    column = {box: index for index, box in enumerate(picture.boxes)}
    for (tail, head), style in picture.arrows.items():
        neighbours = picture.is_summary and column[head] - column[tail] == 1
        options = [f"class={style}", "arrowsize=0.6", f"weight={100 if neighbours else 1}"]
        if style == "hidden":
            options.append("style=invis")
        elif closed.get(tail) != closed.get(head):
            options += [
                f"{end}={closed[box]}" for end, box in (("ltail", tail), ("lhead", head)) if box in closed
            ]
        lines.append(f"{names[tail]} -> {names[head]} [{', '.join(options)}]")
    return "\n".join([*lines, "}"])
