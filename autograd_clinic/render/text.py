"""Results as plain text, and the sentences and rows that their HTML shares. It loads no drawing library."""

import linecache
import textwrap

from .._text import count_text, device_text, names_text, size_text, table_text
from ..diagnose.report import Finding, Report
from ..fit.plan import Plan
from ..memory.trace import Trace
from ..observe.source import Line

Rows = list[tuple[str, ...]]  # the first is the header

_LINE_WIDTH = 100
_LARGEST_HOLDINGS = 6  # rows that fit under a timeline without scrolling; the rest share one


def trace_text(trace: Trace) -> str:
    if trace._measurement is None:
        return "<memory trace, not finished>"
    split = ", ".join(f"{name} {size_text(size)}" for name, size in trace.breakdown.items() if size)
    return f"{trace_headline(trace)}\n{split}\n\n{table_text(trace_rows(trace))}"


def trace_headline(trace: Trace) -> str:
    text = (
        f"Peak on {device_text(trace.device)}: {size_text(trace.peak)} allocated inside the block, "
        f"{size_text(trace.total_peak)} with the tensors that existed before."
    )
    if trace.cuda_allocated_peak is not None and trace.cuda_reserved_peak is not None:
        text += (
            f" torch.cuda counted {size_text(trace.cuda_allocated_peak)} allocated "
            f"and {size_text(trace.cuda_reserved_peak)} reserved."
        )
    return text


def trace_rows(trace: Trace) -> Rows:
    """What is alive at the peak, largest first."""
    rows: Rows = [("alive at the peak", "kind", "module", "made at")]
    for size, category, module, line in trace.at_peak[:_LARGEST_HOLDINGS]:
        rows.append((size_text(size), category, module or "(no module)", str(line or "(existed before)")))
    if rest := trace.at_peak[_LARGEST_HOLDINGS:]:
        rows.append((size_text(sum(h.size for h in rest)), f"{len(rest)} smaller entries", "", ""))
    return rows


def report_text(report: Report) -> str:
    remarks = [*(f"Not checked: {text}" for text in report.unchecked), *report.notes]
    return "\n\n".join([report_headline(report), *map(finding_text, report.findings), *map(_wrap, remarks)])


def report_headline(report: Report) -> str:
    if report.ok:
        return f"{report.tool}: no fault found"
    if not report.findings:
        return f"{report.tool}: no verdict, because not everything could be checked"
    return f"{report.tool}: {count_text(len(report.findings), 'finding')}"


def finding_text(finding: Finding) -> str:
    lines = [finding_headline(finding)]
    if source := finding_source(finding):
        lines.append(f"    {source}")
    lines += [_wrap(text, "  ") for text in finding_paragraphs(finding)]
    return "\n".join(lines)


def finding_headline(finding: Finding) -> str:
    if finding.file is None or finding.line is None:
        return finding.code
    return f"{finding.code} at {Line(finding.file, finding.line)}"


def finding_source(finding: Finding) -> str:
    """The user's line of code, or "" when it is not known."""
    if finding.file is None or finding.line is None:
        return ""
    return linecache.getline(finding.file, finding.line).strip()


def finding_paragraphs(finding: Finding) -> list[str]:
    paragraphs = [finding.message]
    if finding.parameters:
        kind = "Buffers" if finding.code == "buffer-drift" else "Parameters"
        paragraphs.append(f"{kind}: {names_text(finding.parameters)}.")
    return [*paragraphs, f"Fix: {finding.fix}", f"Lesson: {finding.lesson}"]


def plan_text(plan: Plan) -> str:
    parts = [plan_headline(plan), *(textwrap.fill(text, _LINE_WIDTH) for text in plan_paragraphs(plan))]
    if plan.blocks:
        parts += [table_text(plan_rows(plan)), "The same in plain PyTorch:", plan.code]
    return "\n\n".join(parts)


def plan_headline(plan: Plan) -> str:
    if not plan.blocks:
        return "fit_memory: the step fits as it is"
    return f"fit_memory: checkpoint {len(plan.blocks)} of {len(plan.choices)} blocks"


def plan_paragraphs(plan: Plan) -> list[str]:
    measured = (
        f"On {device_text(plan.trace.device)}, a training step with this plan has a measured total "
        f"peak of {size_text(plan.total_peak)}. The budget is {size_text(plan.budget)}."
    )
    if not plan.blocks:
        return [measured, *plan.notes]
    status = (
        "The plan is applied; `undo()` removes it." if plan.applied else "Call `apply()` to use the plan."
    )
    return [measured, *plan.notes, status]


def plan_rows(plan: Plan) -> Rows:
    rows: Rows = [("block", "plan", "a checkpoint drops", "share of the work")]
    for choice in plan.choices:
        action = "checkpoint" if choice.checkpointed else "keep"
        rows.append((choice.block, action, size_text(choice.dropped), f"{choice.work_share:.0%}"))
    return rows


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
