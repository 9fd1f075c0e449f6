import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panel_answers_a_click(lab):
    panel = panels(lab, "06_your_own_model")
    expect(panel).to_contain_text("checkpointed, the step needs")
    assert pictures(panel)

    panel.locator(".noUi-handle").press("Home")
    panel.get_by_role("button", name="Plan", exact=True).click()
    expect(panel).to_contain_text("No plan fits")
