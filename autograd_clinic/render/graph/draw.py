"""`draw_graph`: checks its arguments, chooses the level of detail and describes the result."""

from collections.abc import Collection, Mapping
from typing import Literal

from torch import Tensor, nn

from ..._text import count_text
from .analysis import GraphAnalysis
from .graph import Graph
from .modules import draw_modules
from .operations import draw_operations
from .parameter_groups import group_parameters
from .picture import Kind
from .svg_document import draw_picture

# Up to these sizes, one box per operation still fits on a screen.
_FEW_OPERATIONS, _FEW_PARAMETERS, _FEW_LEAVES = 25, 12, 24
_MAX_BOXES = {"operations": 400, "modules": 80}  # more cannot be read
_MAX_LISTED = 8  # names that fit on a line of the description


def draw_graph(
    loss: Tensor,
    model: nn.Module | None = None,
    *,
    title: str | None = None,
    names: Mapping[str, Tensor] | None = None,
    detail: Literal["auto", "operations", "modules"] = "auto",
    reached: Collection[str] | None = None,
) -> Graph:
    """Draws the autograd graph behind `loss`, without rerunning or changing anything.

    With `model`, parameters are named, and those that backward cannot reach are drawn cut off. `names` labels
    other tensors. `detail` gives one box per operation or per module; "auto" chooses by size. A reentrant
    checkpoint hides its inside: `reached`, the names of the parameters that got a gradient in a real backward
    pass, settles what happens there.
    """
    names = {} if names is None else names
    _check_arguments(loss, model, names, detail)
    analysis = GraphAnalysis(loss, model, names, _check_reached(reached, model, names))
    if detail == "auto":
        small = len(analysis.operations) <= _FEW_OPERATIONS and len(analysis.parameters) <= _FEW_PARAMETERS
        detail = "operations" if small and len(analysis.leaves) <= _FEW_LEAVES else "modules"
    if detail == "operations":
        _check_size(
            len(analysis.operations) + len(analysis.leaves), detail, 'Pass detail="modules" for a summary'
        )
        picture = draw_operations(analysis)
    else:
        picture = draw_modules(analysis)
        _check_size(len(picture.boxes), detail, "Pass one part of the model, such as model.encoder")
    saved = analysis.saved()
    dropped = sum(item.dropped for item in saved)
    kept = len(saved) - dropped
    note = "Backward has run and freed saved tensors." if analysis.freed else ""
    description = "\n".join(filter(None, [*_describe(analysis, kept, dropped), note]))
    drawn = draw_picture(picture, None if title is None else str(title), note, description)
    cut_off, frozen, unsure = map(analysis.named, (Kind.CUT_OFF, Kind.FROZEN, Kind.UNSURE))
    return Graph((drawn,), cut_off, frozen, unsure, kept, dropped, detail)


def _check_arguments(loss: object, model: object, names: object, detail: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"draw_graph needs a tensor, not {type(loss).__name__}. Pass the loss itself, without .item()."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not {type(model).__name__}. Label loose tensors with names={{...}}."
        )
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in names.items()
    ):
        raise TypeError('names must map each name to a tensor, as in names={"images": images}.')
    if detail not in ("auto", "operations", "modules"):
        raise ValueError(f'detail must be "auto", "operations" or "modules", not {detail!r}.')


def _check_reached(
    reached: Collection[str] | None, model: nn.Module | None, names: Mapping[str, Tensor]
) -> set[str] | None:
    if reached is None:
        return None
    known = {*names, *(dict(model.named_parameters()) if model is not None else ())}
    given = {reached} if isinstance(reached, str) else set(reached)
    if unknown := given - known:
        raise ValueError(
            f"reached holds {min(map(repr, unknown))}, which is no parameter's name. "
            "Use the names that model.named_parameters() gives."
        )
    return given


def _check_size(boxes: int, detail: str, advice: str) -> None:
    if boxes > _MAX_BOXES[detail]:
        raise ValueError(
            f"This graph needs {boxes:,} boxes, and more than {_MAX_BOXES[detail]} cannot be read. "
            f"{advice}, or draw an earlier tensor."
        )


def _describe(analysis: GraphAnalysis, kept: int, dropped: int) -> list[str]:
    lines = [
        f"{count_text(len(analysis.operations), 'operation')}, "
        f"{count_text(len(analysis.regions), 'checkpoint')}; "
        f"{count_text(kept, 'saved tensor')} kept, {dropped:,} dropped."
        if analysis.nodes
        else "The tensor has no graph: it does not require grad."
    ]
    groups = group_parameters(analysis.parameters)
    for kind, heading in (
        (Kind.PARAMETER, "Reached"),
        (Kind.CUT_OFF, "Cut off"),
        (Kind.UNSURE, "May be inside a checkpoint"),
        (Kind.FROZEN, "Frozen"),
    ):
        listed = []
        for group in groups:
            listed += (
                [group.name]
                if group.kinds == {kind}
                else [leaf.name for leaf in group.leaves if leaf.kind is kind]
            )
        if listed:
            more = f" and {len(listed) - _MAX_LISTED:,} more" if len(listed) > _MAX_LISTED else ""
            count = count_text(len(analysis.named(kind)), "parameter")
            lines.append(f"{heading} ({count}): {', '.join(listed[:_MAX_LISTED])}{more}.")
    return lines
