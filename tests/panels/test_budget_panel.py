from copy import deepcopy

import pytest
import torch
from panel_driver import every_setting

from helpers import kit


@pytest.mark.slow
def test_every_budget_gets_a_plan_or_the_least_peak_and_nothing_changes():
    model, x = kit.conv_chain(depth=8, width=8), torch.randn(4, 3, 32, 32)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).mean().backward()
    optimizer.step()
    before = deepcopy([model.state_dict(), optimizer.state_dict()["state"], kit.gradients(model)])

    panel = kit.budget_panel(model, lambda: model(x).mean(), optimizer)
    views = {settings["percent"]: view for settings, view in every_setting(panel)}

    assert "No plan fits" in views[10].verdict and views[10].error
    assert views[50].tone == "good" and "checkpoint" in views[50].html()
    assert "With 0 blocks" in views[100].verdict
    after = [model.state_dict(), optimizer.state_dict()["state"], kit.gradients(model)]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
