"""What a diagnostic found, and what it could not check."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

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

    def __str__(self) -> str:
        from ..render.text import finding_text

        return finding_text(self)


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

    def __repr__(self) -> str:
        from ..render.text import report_text

        return report_text(self)

    def _repr_html_(self) -> str:
        from ..render.report import report_html

        return report_html(self)
