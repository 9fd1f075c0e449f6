"""A checkpointing plan as HTML."""

from ..fit.plan import Plan
from . import markup
from .text import plan_headline, plan_paragraphs, plan_rows

_SHORT = 24  # lines of code, or rows of a table, that are shown unfolded


def plan_html(plan: Plan) -> str:
    summary = markup.box(plan_headline(plan), *plan_paragraphs(plan), tone="good")
    if not plan.blocks:
        return summary
    rows = plan_rows(plan)
    return (
        summary
        + _fold("Block by block", markup.table(rows), len(rows))
        + _fold("The same in plain PyTorch", markup.code(plan.code), plan.code.count("\n"))
    )


def _fold(title: str, html: str, length: int) -> str:
    state = " open" if length <= _SHORT else ""
    return (
        f'<details{state} style="margin:6px 0;max-width:848px">'
        f'<summary style="cursor:pointer"><b>{title}</b></summary>{html}</details>'
    )
