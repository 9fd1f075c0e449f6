"""A layer keeps a moving average of its input in a buffer, and updates it without detaching.
The buffer links the graphs of all steps together."""

import torch
from torch import nn

KIND = "watch"
EXPECT = "graph-growth"


class Centre(nn.Module):
    def __init__(self, width, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("average", torch.zeros(width))

    def forward(self, x):
        mean = x.mean(0).detach() if self.fixed else x.mean(0)
        self.average = 0.9 * self.average + 0.1 * mean  # culprit
        return x - x.mean(0)


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), Centre(12, fixed), nn.ReLU(), nn.Linear(12, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def loop():
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.randn(8, 5)).square().mean().backward()
            optimizer.step()

    return model, loop
