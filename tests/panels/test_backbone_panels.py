import pytest
import torch
from panel_driver import choose, every_setting

from autograd_clinic.data.dataset import Cifar10, Split
from helpers import kit
from helpers.scenarios import backbone
from helpers.scenarios.backbone import STAGES, Settings


def expected(use_reentrant, input_requires_grad, method, **frozen):
    """Each stage's fate, from the rules that the lesson states. None means that backward fails."""
    connected, fates, stages = input_requires_grad, {}, [stage for stage in STAGES if stage in frozen]
    for stage in stages:
        cuts = frozen[stage] and method != "flag"
        if frozen[stage] and method == "no_grad" and use_reentrant and connected:
            return None
        if cuts:
            fates = {name: "partial gradient" if fate == "learns" else fate for name, fate in fates.items()}
        lost = use_reentrant and not connected
        fates[stage] = "frozen" if frozen[stage] else "no gradient" if lost else "learns"
        connected = not cuts and not lost and (connected or not frozen[stage])
    return fates


@pytest.mark.slow
def test_every_setting_of_the_step_panel():
    tones = []
    for settings, view in every_setting(kit.checkpoint_panel()):
        fates, html = expected(**settings), view.html()
        tones.append(view.tone)
        assert "image/svg+xml" in html and "map4 = " in html
        if fates is None:
            assert "none of output has requires_grad" in view.error and "no_grad" in view.verdict, settings
            continue
        assert not view.error and "It peaks at" in html
        rows = {stage: html.split(f">{stage}</td>")[1].split("</tr>")[0] for stage in STAGES}
        assert all(row.endswith(f" {fates[stage]}</td>") for stage, row in rows.items()), settings
        assert (view.tone == "good") == (set(fates.values()) <= {"learns", "frozen"}), settings
    assert len(tones) == 288


def test_checkpoints_save_at_least_thirty_percent_on_the_panels_model():
    plain, lean = (backbone.step(Settings(mode), torch.device("cpu")).trace for mode in (None, False))
    assert lean.total_peak <= 0.7 * plain.total_peak


@pytest.fixture
def few_images():
    split = Split(torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), torch.tensor([3, 7]))
    return Cifar10(split, split, source="generated")


@pytest.mark.slow
def test_every_setting_of_the_training_panel(few_images):
    panel = kit.training_panel(few_images)
    for settings, view in every_setting(panel, steps=5):
        del settings["steps"]
        if expected(**settings) is None:
            assert "none of output has requires_grad" in view.error
        else:
            assert "After 5 steps" in view.verdict and "not CIFAR-10" in view.html() and panel._bar.value == 1


@pytest.mark.slow
def test_training_at_the_sliders_default_and_end(few_images):
    panel = kit.training_panel(few_images)
    assert "After 100 steps" in panel._view.verdict
    view = choose(panel, steps=400, use_reentrant=False)
    ours, plain = (word.rstrip(";.") for word in view.verdict.split() if word[0].isdigit() and "." in word)
    assert ours == plain
    assert "use_reentrant=True" in view.html() and "use_reentrant=False" in view.html()  # both curves
