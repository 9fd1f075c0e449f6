"""The backward call lost its indentation, so only the last micro-batch's loss reaches it."""

import torch
import torch.nn.functional as F
from torch import nn

KIND = "compare"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    x, y = torch.randn(16, 5), torch.randint(3, (16,))

    def reference(model):
        F.cross_entropy(model(x), y).backward()

    def candidate(model):
        for xs, ys in zip(x.chunk(4), y.chunk(4)):
            loss = F.cross_entropy(model(xs), ys) / 4
            if fixed:
                loss.backward()
        if not fixed:
            loss.backward()  # culprit

    return model, reference, candidate
