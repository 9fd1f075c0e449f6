"""Each program in cases/ is judged rightly, broken and fixed. `# culprit` marks the line to blame."""

import linecache
import runpy
from pathlib import Path

import pytest

import helpers

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))


def judge(case, fixed):
    program = case["build"](fixed)
    if case["KIND"] != "watch":
        return getattr(helpers, case["KIND"])(*program)
    model, loop = program
    try:
        with helpers.watch(model) as report:
            loop()
    except RuntimeError:
        assert not fixed and case["EXPECT"] == "stale-graph"
    return report


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = runpy.run_path(str(path))
    broken, fixed = judge(case, False), judge(case, True)
    findings = [finding for finding in broken.findings if finding.code == case["EXPECT"]]
    assert findings and not broken.ok, broken
    assert findings[0].file == str(path) and findings[0].fix and findings[0].lesson
    assert fixed.ok, fixed
    if case["KIND"] == "audit":
        assert "# culprit" in linecache.getline(str(path), findings[0].line), broken
