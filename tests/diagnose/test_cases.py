"""Each program in cases/ is judged rightly, broken and fixed. `# culprit` marks the line to blame."""

import linecache
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist

import helpers

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))
# These are blamed on the optimizer's step, or on the first line of a hook.
NOT_AT_THE_CULPRIT = {"bf16_norm_never_moves", "optimizer_before_resize", "offload_dedup_by_address"}


@pytest.fixture(autouse=True)
def no_process_group_is_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def judge(case, fixed):
    program = case["build"](fixed)
    if case["KIND"] != "watch":
        return getattr(helpers, case["KIND"])(*program)
    model, loop = program
    try:
        with helpers.watch(model) as report:
            loop()
    except RuntimeError:
        assert not fixed
    return report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = runpy.run_path(str(path))
    broken, fixed = judge(case, False), judge(case, True)
    findings = [finding for finding in broken.findings if finding.code == case["EXPECT"]]
    assert findings and not broken.ok, broken
    assert findings[0].file == str(path) and findings[0].fix and findings[0].lesson
    assert fixed.ok, fixed
    assert case["KIND"] != "watch" or len(broken.findings) == 1, broken
    is_at_culprit = "# culprit" in linecache.getline(str(path), findings[0].line)
    assert is_at_culprit == (path.stem not in NOT_AT_THE_CULPRIT), broken
