import pytest
from lesson_page import panels, pictures
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_lesson_runs_and_its_panels_answer_clicks(lab):
    step, training = (panels(lab, "04_accumulation").nth(0), lab.page.locator(".clinic-panel").nth(1))
    expect(step).to_contain_text("equals that of one batch of 32")
    concatenated = pictures(step)

    step.get_by_role("button", name="never").click()
    expect(step).to_contain_text("through the graph a second time")
    step.get_by_label("retain_graph=True").click()
    expect(step).to_contain_text("inplace operation")
    step.get_by_role("button", name="backward each").click()
    expect(step).to_contain_text("equals that of one batch of 32")
    assert len(pictures(step) - concatenated) == 1

    training.get_by_role("button", name="concatenate").click()
    training.get_by_role("button", name="slice").click()
    training.get_by_role("button", name="Train", exact=True).click()
    expect(training).to_contain_text("The second update fails")
