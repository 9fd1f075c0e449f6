import pytest
import torch
from panel_driver import assert_tone_agrees_with_the_peak, choose, every_setting

from autograd_clinic.data.dataset import Cifar10, Split
from helpers import kit


def fate(method, reset, retain_graph, checkpointing, **sizes):
    """What happens in the second update, by the rules that the lesson states."""
    if method != "concatenate" or reset == "new":
        return "right"
    if reset == "detach":
        return "stale rows"
    if not retain_graph:
        return "a second time"
    if not checkpointing:
        return "inplace operation"
    return "stale rows and history" if reset == "never" else "history"


@pytest.mark.slow
def test_every_setting_of_the_update_panel():
    fates = []
    for settings, view in every_setting(kit.accumulation_panel()):
        fates.append(expected := fate(**settings))
        assert (view.tone == "bad") == (expected != "right"), settings
        if expected == "right":
            assert_tone_agrees_with_the_peak(view)
            waits = settings["method"] == "concatenate" and not settings["checkpointing"]
            assert not (waits and view.tone == "good"), settings
        assert ("retain_graph=True" in view.columns[0]) == settings["retain_graph"]
        assert ("checkpoint(" in view.columns[0]) == settings["checkpointing"]
        if expected in ("a second time", "inplace operation"):
            assert expected in view.error and "second update fails" in view.verdict, settings
            continue
        size = settings["size"] * settings["steps"]
        words = {"right": f"one batch of {size},", "history": "every earlier graph"}
        assert words.get(expected, f"{2 * size} rows instead of {size}") in view.verdict, settings
        assert not view.error and "It peaks at" in view.html()
    assert len(fates) == 432 and len(set(fates)) == 6


@pytest.fixture
def few_images():
    split = Split(torch.randint(256, (128, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (128,)))
    return Cifar10(split, split, source="generated")


@pytest.mark.slow
def test_every_setting_of_the_training_panel(few_images):
    panel = kit.accumulation_training_panel(few_images)
    assert "After 250 updates of 32 images" in panel._view.verdict
    for settings, view in every_setting(panel, images=384, size=16, lr=0.008):
        expected = fate(**settings)
        if expected in ("a second time", "inplace operation"):
            assert expected in view.error, settings
        elif "history" in expected:
            assert "Given up after 2 updates" in view.verdict, settings
        else:
            assert f"at rate {settings['lr']:g}, the loss is" in view.verdict, settings
            assert "not CIFAR-10" in view.html()


@pytest.mark.slow
def test_training_at_the_sliders_ends(few_images):
    panel = kit.accumulation_training_panel(few_images)
    view = choose(panel, images=32000, size=16, steps=8, method="large")
    assert "After 250 updates of 128 images" in view.verdict
    assert "one large batch, 8 × 16" in view.html() and "backward each, 4 × 8" in view.html()  # both curves
    runaway = choose(panel, method="concatenate", reset="never", retain_graph=True, checkpointing=True)
    assert "Given up after 2 updates" in runaway.verdict


def test_the_tradeoff_chart_describes_its_points():
    chart = kit.plot_tradeoff("Cost?", {"plain": {"$a": (10.0, 2**21)}, "lean": {"b": (14.0, 2**20)}})
    assert "plain, $a: 10 ms and 2.0 MiB. lean, b: 14 ms and 1.0 MiB." in chart.alt
    with pytest.raises(ValueError, match="nothing to plot"):
        kit.plot_tradeoff("Cost?", {"plain": {}})
