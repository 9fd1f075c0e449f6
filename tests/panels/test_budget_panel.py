import html
import re
from copy import deepcopy

import pytest
import torch
from panel_driver import choose, every_setting

from helpers import fit_memory, kit, track_memory


@pytest.mark.slow
def test_every_budget_gets_a_plan_or_the_least_peak_and_nothing_changes():
    model, x = kit.conv_chain(depth=8, width=8), torch.randn(4, 3, 32, 32)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).mean().backward()
    optimizer.step()
    before = deepcopy([model.state_dict(), optimizer.state_dict()["state"], kit.gradients(model)])

    panel = kit.budget_panel(model, lambda: model(x).mean(), optimizer)
    views = {settings["percent"]: view for settings, view in every_setting(panel)}

    assert "No plan fits" in views[10].verdict and views[10].note.endswith(".")
    assert views[50].tone == "good" and "checkpoint" in views[50].html()
    assert "no checkpoint added" in views[100].verdict and views[100].tone == "neutral"
    after = [model.state_dict(), optimizer.state_dict()["state"], kit.gradients(model)]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.slow
def test_it_opens_on_a_budget_that_fits_and_its_code_gives_that_plan():
    layers = [
        torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU(), torch.nn.GELU()) for _ in range(6)
    ]
    model, x = torch.nn.Sequential(*layers), torch.randn(256, 128)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        return model(x).mean()

    panel = kit.budget_panel(model, step, optimizer)
    assert panel._view.tone == "good" and panel._inputs["percent"].value > 50
    names = {"fit_memory": fit_memory, "model": model, "step": step, "optimizer": optimizer}
    exec(html.unescape(re.search("<pre[^>]*>(.*?)</pre>", panel._view.html(), re.DOTALL)[1]), names)
    step().backward()
    optimizer.step()
    with track_memory(model, optimizer) as trace:
        model.zero_grad()
        step().backward()
        optimizer.step()
    assert names["plan"].applied and trace.total_peak <= names["plan"].budget


@pytest.mark.slow
def test_a_model_that_was_made_again_is_not_blamed_and_stop_changes_nothing():
    models, x = [kit.conv_chain(depth=4, width=4)], torch.randn(2, 3, 16, 16)
    panel = kit.budget_panel(models[0], lambda: models[-1](x).mean())
    calls = iter(range(100))

    def progress(share):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        panel._run(percent=90, progress=progress)
    assert choose(panel, percent=100).tone == "neutral"
    models.append(kit.conv_chain(depth=4, width=4))
    assert "run this cell again" in choose(panel).verdict
    assert all(parameter.grad is None for model in models for parameter in model.parameters())
