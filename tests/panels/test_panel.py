import threading
import warnings

import pytest
import torch
from panel_driver import choose, every_setting

from helpers.panels import cell_lock
from helpers.panels.controls import Choice, Slider, Toggle
from helpers.panels.panel import Panel, View

ROWS = {
    "<i>row</i>": [Toggle("on", "<b>on</b>"), Choice("mode", {"off": None, "yes": True, "no": False}, None)],
    "size": [Slider("size", (1, 2, 4, 8), 2)],
}


def echo(**settings):
    return View(repr(sorted(settings.items())))


def test_each_change_reruns_once_with_the_widgets_values():
    calls = []
    panel = Panel("echo", ROWS, lambda **settings: calls.append(settings) or echo(**settings))
    assert calls == [{"on": False, "mode": None, "size": 2}]
    seen = [settings for settings, view in every_setting(panel) if view == echo(**settings)]
    assert len(seen) == len({tuple(settings.values()) for settings in seen}) == 2 * 3 * 3
    assert calls[1:] == seen


def test_a_callback_has_gradients_on_and_leaves_the_random_state_alone():
    panel = Panel("", ROWS, lambda **_: View(f"{torch.is_grad_enabled()} {torch.rand(1)}"))
    before = torch.get_rng_state()
    with torch.no_grad():
        assert choose(panel, on=True).verdict.startswith("True")
    assert torch.equal(before, torch.get_rng_state())


def test_a_fault_is_shown_and_the_panel_recovers():
    panel = Panel("", ROWS, lambda on, **_: View(str(1 / (not on))))
    with pytest.raises(ZeroDivisionError):
        choose(panel, on=True)
    assert "ZeroDivisionError" in panel._output.value
    assert choose(panel, on=False).verdict == "1.0"


def test_a_panel_that_fails_at_the_start_fails_its_cell():
    with pytest.raises(ZeroDivisionError):
        Panel("", ROWS, lambda **_: 1 / 0)._ipython_display_()


def test_a_button_waits_for_its_click_and_survives_an_interrupt():
    def run(on, progress, **_):
        progress(0.5)
        if on:
            raise KeyboardInterrupt
        return View("done")

    panel = Panel("", ROWS, run, button="Go")
    panel._inputs["on"].value = True
    assert panel._view.verdict == "done" and panel._bar.value == 0.5
    assert "Interrupted" in choose(panel).verdict and not panel._button.disabled
    assert choose(panel, on=False).verdict == "done"


def test_a_callback_on_another_thread_waits_for_the_running_cell():
    panel = Panel("", ROWS, echo)
    click = threading.Thread(target=choose, args=[panel], kwargs={"on": True})
    cell_lock._cell_starts()
    try:
        click.start()
        click.join(0.2)
        assert "('on', False)" in panel._view.verdict
    finally:
        cell_lock._cell_ends()
    click.join()
    assert "('on', True)" in panel._view.verdict


def test_text_stays_text_and_building_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        panel = Panel("<script>", ROWS, lambda **_: View("<script>", error="<script>"))
    for html in (panel._picture(), panel._output.value):
        assert "<script>" not in html and "<i>row" not in html and "<b>on" not in html
