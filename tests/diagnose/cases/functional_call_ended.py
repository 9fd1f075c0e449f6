"""`functional_call` swaps in other weights for the forward pass only, so the replay uses the module's own."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

KIND = "audit"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = model.body

        def forward(self, h):
            return self.body(h) if fixed else checkpoint(self.body, h, use_reentrant=False)  # culprit

    wrapped = Wrapped()

    def step():
        fast = {name: 0.5 * p for name, p in wrapped.named_parameters()}
        run = partial(torch.func.functional_call, wrapped, fast)
        return loss(checkpoint(run, model.stem(x), use_reentrant=False) if fixed else run(model.stem(x)))

    return model, step
