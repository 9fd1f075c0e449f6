"""The outcomes of `ddp_matrix`, as one table in which a silent failure stands out."""

from collections.abc import Mapping
from html import escape

from autograd_clinic._text import table_text
from autograd_clinic.render import markup
from autograd_clinic.render.display import TextAndHtml

Matrix = Mapping[str, Mapping[str, str]]

_CELL = "padding:3px 5px;text-align:center;min-width:34px;border:1px solid #8883"
_EDGE = "border-left:2px solid #888"
_RIGHT, _ERROR = "background:#009E7330", "background:#E69F0050"
_WRONG = "background:#B8420F;color:white;font-weight:bold"
_ERRORS = {  # each one's letter, and PyTorch's words for it
    "unfinished": ("U", "`Expected to have finished reduction`"),
    "graph changed": ("C", "`training graph has changed`"),
    "ready twice": ("T", "`Expected to mark a variable ready only once`"),
    "no graph": ("N", "`element 0 of tensors does not require grad`"),
}


def plot_ddp_matrix(workloads: Mapping[str, Matrix]) -> TextAndHtml:
    """`{workload: ddp_matrix(workload)}`, side by side."""
    if not workloads or not all(isinstance(row, Mapping) for m in workloads.values() for row in m.values()):
        raise TypeError("plot_ddp_matrix takes a dict from each workload to its result from ddp_matrix.")
    rows = list(next(iter(workloads.values())))
    flags = list(next(iter(workloads.values()))[rows[0]])
    head = "".join(
        f'<th colspan="{len(flags)}" style="{_CELL};{_EDGE}">{escape(name)}</th>' for name in workloads
    )
    lines = [f"<th></th>{head}", "<th></th>" + len(workloads) * _cells([(escape(f), "", "") for f in flags])]
    for row in rows:
        groups = (_cells([_look(matrix[row][flag]) for flag in flags]) for matrix in workloads.values())
        lines.append(f'<th style="text-align:left;padding:3px 8px">{escape(row)}</th>{"".join(groups)}')
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    html = (
        "<b>Which checkpoints survive DDP?</b> Two gloo ranks on CPU"
        '<div style="overflow-x:auto"><table style="border-collapse:collapse;font-size:12px;margin:6px 0;'
        f'table-layout:auto">{body}</table></div>{_legend()}'
    )
    tables = (
        [[name, *flags], *([row, *matrix[row].values()] for row in rows)]
        for name, matrix in workloads.items()
    )
    return TextAndHtml("\n\n".join(map(table_text, tables)), html)


def _look(label: str) -> tuple[str, str, str]:
    """A cell's text, style and tooltip."""
    if label == "ok":
        return "✓", _RIGHT, label
    if label.startswith("WRONG"):
        return "WRONG", _WRONG, label
    return (
        next((letter for name, (letter, _) in _ERRORS.items() if label.startswith(name)), "E"),
        _ERROR,
        label,
    )


def _cells(looks: list[tuple[str, str, str]]) -> str:
    return "".join(
        f'<td title="{escape(tip)}" style="{_CELL};{style};{"" if index else _EDGE}">{text}</td>'
        for index, (text, style, tip) in enumerate(looks)
    )


def _legend() -> str:
    entries = [("✓", _RIGHT, "right on both ranks, in every iteration")]
    entries.append(("WRONG", _WRONG, "backward ends with no error, and leaves wrong gradients"))
    entries += [(letter, _ERROR, f"raises {words}") for letter, words in _ERRORS.values()]
    return "".join(
        f'<div style="font-size:12px;margin:2px 0"><span style="display:inline-block;{_CELL};padding:0 5px;'
        f'min-width:48px;{style}">{text}</span> {markup.prose(meaning)}</div>'
        for text, style, meaning in entries
    )
