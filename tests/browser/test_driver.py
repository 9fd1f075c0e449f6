"""The driver sees what it must see: otherwise a lesson could pass with its cells or callbacks broken."""

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

PANEL = """
import threading, time, ipywidgets
box, label, output = ipywidgets.Checkbox(description="toggle"), ipywidgets.Label(), ipywidgets.Output()

@output.capture()
def changed(change):
    time.sleep(0.5)
    assert change.new, "switched off"
    label.value = f"ran on {threading.current_thread().name}"

box.observe(changed, "value")
ipywidgets.VBox([box, label, output])
"""


def test_clicks_errors_and_pictures(lab, tmp_path):
    cells = [
        nbformat.v4.new_code_cell(PANEL),
        nbformat.v4.new_markdown_cell("A line.\n\n" * 60),
        nbformat.v4.new_code_cell("assert box.value is None, 'last cell'"),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab.folder / "scratch é.ipynb")
    lab.open("scratch é")
    with pytest.raises(AssertionError, match="AssertionError: last cell"):
        lab.run_all()

    lab.page.get_by_label("toggle", exact=True).check()
    expect(lab.page.get_by_text("ran on MainThread")).to_be_visible(timeout=60_000)
    lab.page.get_by_label("toggle", exact=True).uncheck()
    lab.wait_until_idle()
    expect(lab.page.locator(".jupyter-widgets").first).to_contain_text("switched off", timeout=60_000)
    assert "switched off" in lab.errors()[1]

    lab.theme("dark")
    pictures = [Image.open(path).convert("L") for path in lab.screenshots(tmp_path)]
    assert len(pictures) >= 2
    assert all(picture.resize((1, 1)).getpixel((0, 0)) < 80 for picture in pictures)
