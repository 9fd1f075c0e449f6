"""Layer drop is decided inside the checkpoint with NumPy, so the replay skips other layers."""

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

    np.random.seed(1)

    def run(h, keep=None):
        for i, layer in enumerate(model.body):
            if keep[i] if fixed else np.random.rand() > 0.5:  # culprit
                h = h + layer(h)
        return h

    def step():
        return loss(
            checkpoint(run, model.stem(x), np.random.rand(3) > 0.3 if fixed else None, use_reentrant=True)
        )

    return model, step
