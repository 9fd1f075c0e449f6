"""The loop divides each loss, and then divides the finished gradients as well."""

import torch
import torch.nn.functional as F
from torch import nn

KIND = "compare"
EXPECT = "scaled-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    x, y = torch.randn(16, 5), torch.randint(3, (16,))

    def reference(model):
        F.cross_entropy(model(x), y).backward()

    def candidate(model):
        for xs, ys in zip(x.chunk(4), y.chunk(4)):
            (F.cross_entropy(model(xs), ys) / 4).backward()
        if not fixed:
            for parameter in model.parameters():
                parameter.grad /= 4  # culprit

    return model, reference, candidate
