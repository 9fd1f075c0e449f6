"""Clipping stayed in the loop when accumulation was added, so it acts on unfinished sums."""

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
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def candidate(model):
        for index, (xs, ys) in enumerate(zip(x.chunk(4), y.chunk(4))):
            (F.cross_entropy(model(xs), ys) / 4).backward()
            if index == 3 or not fixed:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # culprit

    return model, reference, candidate
