"""The width of a slimmable network is a class attribute, switched between two forward passes."""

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

    class Slim(nn.Linear):
        width = 8

        def forward(self, h, width=None):
            return (super().forward(h) * (torch.arange(8) < (width or Slim.width))).tanh()

    model.slim = Slim(8, 8)

    def step():
        total = 0
        for width in 8, 4:
            Slim.width = width  # culprit
            total += loss(
                checkpoint(model.slim, model.stem(x), width if fixed else None, use_reentrant=False)
            )
        return total

    return model, step
