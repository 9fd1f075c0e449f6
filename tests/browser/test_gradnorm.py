import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panel_answers_clicks(lab):
    panel = panels(lab, "03_gradnorm").nth(0)
    expect(panel).to_contain_text("memory grows with every step")
    leaking = pictures(panel)

    panel.get_by_label("detach the logged loss").click()
    expect(panel).to_contain_text("each graph lives on into the next step")
    panel.get_by_label("retain_graph in the total's backward").click()
    expect(panel).to_contain_text("The step fails")
    panel.get_by_role("button", name="norms first").click()
    expect(panel).to_contain_text("The norms are right, and no graph's activations outlive their step")
    assert len(pictures(panel) - leaking) == 1

    panel.get_by_role("button", name="posted subtraction").click()
    expect(panel).to_contain_text("The norms are wrong")
