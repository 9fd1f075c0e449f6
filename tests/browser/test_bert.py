import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytest.importorskip("transformers")
pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panel_answers_clicks(lab):
    panel = panels(lab, "05_transformers").first
    expect(panel).to_contain_text("nothing but integers")
    broken = pictures(panel)

    panel.get_by_role("button", name="dummy argument").click()
    expect(panel).to_contain_text("the one replay rebuilds")
    assert len(pictures(panel) - broken) == 1

    panel.get_by_role("button", name="returning ModelOutput").click()
    expect(panel).to_contain_text("does not see the tensors")

    panel.get_by_role("button", name="selectively").click()
    expect(panel).to_contain_text("PyTorch refuses")

    panel.get_by_label("eval()").click()
    expect(panel).to_contain_text("no layer was replayed")
