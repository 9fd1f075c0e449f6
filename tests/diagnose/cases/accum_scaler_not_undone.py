"""The gradients are read while they still carry the GradScaler's factor."""

import torch
import torch.nn.functional as F
from torch import nn

KIND = "compare"
EXPECT = "scaled-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    x, y = torch.randn(16, 5), torch.randint(3, (16,))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def reference(model):
        F.cross_entropy(model(x), y).backward()

    def candidate(model):
        for xs, ys in zip(x.chunk(4), y.chunk(4)):
            scaler.scale(F.cross_entropy(model(xs), ys) / 4).backward()  # culprit
        if fixed:
            scaler.unscale_(optimizer)

    return model, reference, candidate
