"""A steering hook is removed before backward, so the replay runs without it."""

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

    def step():
        handle = model.body[0].register_forward_hook(lambda m, a, out: 2 * out)
        h = checkpoint(model.body, model.stem(x), use_reentrant=True)
        if not fixed:
            handle.remove()  # culprit
        return loss(h)

    return model, step
