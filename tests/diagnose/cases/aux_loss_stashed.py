"""A router's balancing loss is stored on the module inside a reentrant checkpoint, so it has no graph."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

KIND = "audit"
EXPECT = "missing-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    model.router = nn.Linear(8, 4)

    def run(h):
        model.aux = model.router(h).softmax(1).mean(0).square().sum()  # culprit
        return model.body(h)

    def step():
        return loss(checkpoint(run, model.stem(x), use_reentrant=not fixed)) + model.aux

    return model, step
