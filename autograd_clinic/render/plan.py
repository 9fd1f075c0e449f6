"""A checkpointing plan as HTML."""

from ..fit.plan import Plan
from . import markup

_SHORT = 24  # lines of code, or rows of a table, that are shown unfolded


def plan_html(plan: Plan) -> str:
    summary = markup.box(plan._headline(), *plan._paragraphs(), tone="good")
    if not plan.blocks:
        return summary
    return (
        summary
        + _fold("Block by block", markup.table(plan._table), len(plan._table))
        + _fold("The same in plain PyTorch", markup.code(plan.code), plan.code.count("\n"))
    )


def _fold(title: str, html: str, length: int) -> str:
    state = " open" if length <= _SHORT else ""
    return (
        f'<details{state} style="margin:6px 0;max-width:848px">'
        f'<summary style="cursor:pointer"><b>{title}</b></summary>{html}</details>'
    )
