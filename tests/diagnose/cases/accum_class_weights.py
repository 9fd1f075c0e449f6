"""A weighted mean divides by the weights of the labels present, and those differ between micro-batches."""

import torch
import torch.nn.functional as F
from torch import nn

KIND = "compare"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    x, y = torch.randn(16, 5), torch.randint(3, (16,))
    weight = torch.tensor([1.0, 3.0, 10.0])

    def reference(model):
        F.cross_entropy(model(x), y, weight).backward()

    def candidate(model):
        for xs, ys in zip(x.chunk(4), y.chunk(4)):
            loss = F.cross_entropy(model(xs), ys, weight)  # culprit
            share = weight[ys].sum() / weight[y].sum() if fixed else 1 / 4
            (loss * share).backward()

    return model, reference, candidate
