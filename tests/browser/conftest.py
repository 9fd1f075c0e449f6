import os
from contextlib import ExitStack

import pytest
from lab_driver import NoBrowser, running_lab


@pytest.fixture
def lab():
    """JupyterLab in Chromium, on fresh copies of the notebooks."""
    with ExitStack() as stack:
        try:
            lab = stack.enter_context(running_lab())
        except NoBrowser as reason:
            if os.environ.get("CLINIC_REQUIRE_BROWSER") == "1":
                pytest.fail(f"CLINIC_REQUIRE_BROWSER is set, and this test {reason}", pytrace=False)
            pytest.skip(str(reason))
        yield lab
