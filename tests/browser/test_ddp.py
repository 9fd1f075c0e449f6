import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panel_answers_clicks(lab):
    panel = panels(lab, "02_ddp").nth(0)
    expect(panel).to_contain_text("a replay calls the DDP wrapper")
    broken = pictures(panel)

    panel.get_by_role("button", name="inside: stem").click()
    expect(panel).to_contain_text("Both ranks get one process's gradients")
    assert len(broken) == len(pictures(panel) - broken) == 1

    panel.get_by_label("use_reentrant").click()
    expect(panel).to_contain_text("still waiting for stem")
    panel.get_by_label("find_unused_parameters").click()
    expect(panel).to_contain_text("No error, but the gradients are off")
