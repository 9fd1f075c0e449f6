"""Weights are clipped through `.data` between forward and backward, so the replay uses other weights."""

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
        if fixed:
            model.body[0].weight.data.clamp_(-0.1, 0.1)
        h = checkpoint(model.body, model.stem(x), use_reentrant=False)
        if not fixed:
            model.body[0].weight.data.clamp_(-0.1, 0.1)  # culprit
        return loss(h)

    return model, step
