"""What a diagnostic found, and what it could not check."""

import linecache
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from .._text import names_text
from ..observe.source import Line

Code = Literal[
    "missing-gradient",
    "wrong-gradient",
    "scaled-gradient",
    "buffer-drift",
    "step-fails",
    "graph-growth",
    "memory-growth",
    "stale-graph",
]


@dataclass(frozen=True)
class Finding:
    """One fault. `message` gives its cause, and `lesson` is the notebook that explains it."""

    code: Code
    message: str
    fix: str
    file: str | None
    line: int | None
    parameters: list[str]
    lesson: str

    @classmethod
    def _at(
        cls, line: Line | None, code: Code, message: str, fix: str, parameters: Iterable[str], lesson: str
    ) -> "Finding":
        file, number = line or (None, None)
        return cls(code, message, fix, file, number, list(parameters), lesson)

    def _place(self) -> str:
        return "" if self.file is None or self.line is None else str(Line(self.file, self.line))

    def _source(self) -> str:
        return (
            "" if self.file is None or self.line is None else linecache.getline(self.file, self.line).strip()
        )

    def _paragraphs(self) -> list[str]:
        kind = "Buffers" if self.code == "buffer-drift" else "Parameters"
        touched = [f"{kind}: {names_text(self.parameters)}."] if self.parameters else []
        return [self.message, *touched, f"Fix: {self.fix}", f"Lesson: {self.lesson}"]

    def __str__(self) -> str:
        heading = " at ".join(filter(None, [self.code, self._place()]))
        source = [f"    {self._source()}"] if self._source() else []
        return "\n".join([heading, *source, *(_wrap(text, "  ") for text in self._paragraphs())])


@dataclass(repr=False)
class Report:
    """`findings` are faults, `unchecked` says what could not be judged, and `notes` what was measured."""

    tool: str
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """True when there is no finding and nothing is unchecked."""
        return not self.findings and not self.unchecked

    def _headline(self) -> str:
        if self.ok:
            return f"{self.tool}: no fault found"
        if not self.findings:
            return f"{self.tool}: no verdict, because not everything could be checked"
        return f"{self.tool}: {len(self.findings)} finding{'s' * (len(self.findings) > 1)}"

    def __repr__(self) -> str:
        rest = [*(f"Not checked: {text}" for text in self.unchecked), *self.notes]
        return "\n\n".join([self._headline(), *map(str, self.findings), *map(_wrap, rest)])

    def _repr_html_(self) -> str:
        from ..render.report import report_html

        return report_html(self)


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
