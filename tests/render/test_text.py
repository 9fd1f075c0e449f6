import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, torch, autograd_clinic as clinic
from autograd_clinic.diagnose.report import Finding, Report

model = torch.nn.Sequential(torch.nn.Linear(2, 2))
plan = clinic.fit_memory(model, lambda: model(torch.ones(2)).sum(), "1 GiB")
finding = Finding("stale-graph", "A cause.", "A remedy.", None, None, ["weight"], "a lesson")
print(plan, plan.trace, Report("audit", [finding]), sep="\\n")
print("matplotlib" in sys.modules)
"""


def test_printing_a_result_loads_no_drawing_library():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    for words in "fits as it is", "alive at the peak", "audit: 1 finding", "  Fix: A remedy.":
        assert words in printed
    assert printed.endswith("False\n")
