import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panel_answers_a_click(lab):
    panel = panels(lab, "06_your_own_model")
    expect(lab.page.get_by_text("Your diagnosis first")).to_have_count(5)
    expect(lab.page.get_by_text("no-update at patient_plain.py")).to_be_hidden()
    lab.page.get_by_text("Or give up").first.click()
    expect(lab.page.get_by_text("no-update at patient_plain.py")).to_be_visible()
    expect(panel).to_contain_text("checkpointed, the step needs")
    assert pictures(panel)

    panel.locator(".noUi-handle").press("Home")
    panel.get_by_role("button", name="Plan", exact=True).click()
    expect(panel).to_contain_text("No plan fits")
