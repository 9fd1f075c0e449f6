"""Each lesson runs in JupyterLab, and a click on its panel changes what the panel shows."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
expect.set_options(timeout=120_000)


def panels(lab, lesson):
    lab.open(lesson)
    lab.run_all()
    expect(lab.page.locator(".jp-Cell [data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
    return lab.page.locator(".clinic-panel")


def pictures(panel):
    """The sources of a panel's pictures, all of which the browser must have been able to draw."""
    images = panel.locator(".clinic-view img")
    assert all(images.evaluate_all("all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"))
    return set(images.evaluate_all("all => all.map(image => image.src)"))


def test_checkpoint_basics(lab):
    step, training = (panels(lab, "01_checkpoint_basics").nth(0), lab.page.locator(".clinic-panel").nth(1))
    expect(step).to_contain_text("stage4 get no gradient")
    broken = pictures(step)

    step.get_by_role("button", name="use_reentrant=False").click()
    expect(step).to_contain_text("Every part gets the right gradient")
    expect(step).to_contain_text("map1 = checkpoint(stage1, images, use_reentrant=False)")
    assert len(broken) == len(pictures(step) - broken) == 2

    step.get_by_label("stage3").click()
    expect(step).to_contain_text("stage3.requires_grad_(False)")
    step.get_by_role("button", name="detach").click()
    expect(step).to_contain_text("stage1 and stage2 get only part")

    step.get_by_role("button", name="use_reentrant=True").click()
    step.get_by_label("images.requires_grad_()").click()
    step.get_by_role("button", name="no_grad").click()
    expect(step).to_contain_text("Backward fails")

    before = pictures(training)
    training.get_by_role("button", name="use_reentrant=False").click()
    training.get_by_role("button", name="Train", exact=True).click()
    expect(training).to_contain_text("images, use_reentrant=False")
    assert pictures(training) != before
