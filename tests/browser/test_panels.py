"""What every panel does in JupyterLab, on a laptop's screen."""

import nbformat
import pytest
from lab_driver import PANEL, SCROLLER
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
expect.set_options(timeout=120_000)

CELLS = [
    "from helpers import kit\nkit.checkpoint_panel()",
    """import time
from helpers.panels.controls import Slider
from helpers.panels.panel import Panel
from helpers.panels.view import View

def run(size, progress):
    while size == 4:
        progress(0.5)
        time.sleep(0.01)
    return View(f"ran with {size}")

Panel("Long", {"size": [Slider("size", (1, 2, 4), 1)]}, run, button="Go")""",
]


def test_fit_keyboard_marks_stop_and_restart(lab):
    lab.page.set_viewport_size({"width": 1366, "height": 900})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=kernel)
    nbformat.write(notebook, lab.folder / "panels.ipynb")
    lab.open("panels")
    lab.page.evaluate("jupyterapp.shell.expandLeft()")
    lab.run_all()
    page, keys = lab.page, lab.page.keyboard
    step, long = page.locator(".clinic-panel").nth(0), page.locator(".clinic-panel").nth(1)
    hints = page.locator(".clinic-restart")
    expect(hints.first).to_be_hidden()

    step.get_by_role("button", name="use_reentrant=True").focus()
    for key in "Tab", "Space":
        keys.press(key)
    expect(step).to_contain_text("Every part gets the right gradient")
    for key in 3 * ("Tab", "Space"):
        keys.press(key)
    expect(step).to_contain_text("over 100%")
    assert step.bounding_box()["height"] <= page.locator(SCROLLER).bounding_box()["height"]
    step.get_by_role("button", name="off").focus()
    keys.press("Enter")
    expect(step).to_contain_text("map1 = stage1(images)")

    # The mark must not wait for the kernel, which is kept busy here until it is interrupted.
    session = f"{PANEL}.sessionContext.session.kernel"
    page.evaluate(f"() => {{ {session}.requestExecute({{code: 'time.sleep(600)', stop_on_error: false}}) }}")
    page.wait_for_function(f"{session}.status === 'busy'")
    expect(step.locator(".clinic-outdated")).to_be_hidden()
    step.get_by_label("stage4").click()
    expect(step.get_by_text("Working…")).to_be_visible()
    long.locator(".noUi-handle").press("ArrowRight")
    expect(long.get_by_text("Out of date")).to_be_visible()
    page.evaluate(f"{session}.interrupt()")
    expect(step).to_contain_text("stage4.requires_grad_(False)")
    expect(step.locator(".clinic-outdated")).to_be_hidden()

    long.get_by_role("button", name="Go").press("Space")
    expect(long).to_contain_text("ran with 2")
    long.locator(".noUi-handle").press("ArrowRight")
    long.get_by_role("button", name="Go").press("Enter")
    expect(long).to_contain_text("Working… 50%")
    for key in "Tab", "Space":
        keys.press(key)
    expect(long.get_by_text("Stopped.")).to_be_visible()
    expect(long).to_contain_text("ran with 2")

    page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
    expect(hints.first).to_be_visible()
    page.evaluate(f"{PANEL}.context.save()")
    lab.open("panels")
    expect(hints.first).to_contain_text("run this cell again")
    expect(page.get_by_text("model not found").first).to_be_hidden()
    page.locator(".jp-CodeCell .cm-content").first.click()
    keys.press("Shift+Enter")
    expect(page.locator(".clinic-panel")).to_contain_text("stage4 get no gradient")
    expect(hints.first).to_be_hidden()
