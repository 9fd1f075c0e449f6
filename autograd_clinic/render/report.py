"""A diagnostic's report as HTML."""

from ..diagnose.report import Finding, Report
from . import markup


def report_html(report: Report) -> str:
    if report.ok:
        return markup.box(report._headline(), *report.notes, tone="good")
    parts = [f'<div style="margin:4px 0"><b>{markup.prose(report._headline())}</b></div>']
    parts += map(_finding, report.findings)
    parts += [markup.box("Not checked", text) for text in report.unchecked]
    parts += [
        f'<div style="margin:4px 0;max-width:840px">{markup.prose(text)}</div>' for text in report.notes
    ]
    return "".join(parts)


def _finding(finding: Finding) -> str:
    heading = " at ".join(filter(None, [finding.code, finding._place()]))
    return markup.box(heading, *finding._paragraphs(), tone="bad", quote=finding._source())
