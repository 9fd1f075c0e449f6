"""A running mean is a plain attribute, not a buffer, and the replay updates it again."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

KIND = "audit"
EXPECT = "buffer-drift"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = torch.zeros(8)

        def forward(self, h):
            self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
            return h - h.mean(0)

    model.centre = Centre()

    def step():
        h = model.stem(x)
        if fixed:
            return loss(checkpoint(model.body, model.centre(h), use_reentrant=False))
        return loss(checkpoint(nn.Sequential(model.centre, model.body), h, use_reentrant=False))  # culprit

    return model, step
