"""What the browser tests of the lessons share."""

from playwright.sync_api import expect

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
