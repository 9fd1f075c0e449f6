"""The input shares memory with a NumPy array that is refilled before backward, which no version counter
sees."""

import numpy as np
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

    frames, staging = np.random.randn(3, 16, 8).astype("f"), np.zeros((16, 8), "f")

    def step():
        h = model.stem(x)
        for frame in frames:
            staging[:] = frame  # culprit
            shift = torch.from_numpy(frame if fixed else staging)
            h = checkpoint(lambda t, s: model.body(t + s), h, shift, use_reentrant=False)
        return loss(h)

    return model, step
