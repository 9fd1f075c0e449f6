"""A diagnostic's report as HTML."""

from ..diagnose.report import Finding, Report
from . import markup
from .text import finding_headline, finding_paragraphs, finding_source, looked_for, report_headline


def report_html(report: Report) -> str:
    if report.ok:
        return markup.box(report_headline(report), *report.notes, *looked_for(report), tone="good")
    parts = [f'<div style="margin:4px 0"><b>{markup.prose(report_headline(report))}</b></div>']
    parts += map(_finding, report.findings)
    parts += [markup.box("Not checked", text) for text in report.unchecked]
    parts += [
        f'<div style="margin:4px 0;max-width:840px">{markup.prose(text)}</div>'
        for text in report.notes + looked_for(report)
    ]
    return "".join(parts)


def _finding(finding: Finding) -> str:
    heading, source = finding_headline(finding), finding_source(finding)
    return markup.box(heading, *finding_paragraphs(finding), tone="bad", quote=source)
