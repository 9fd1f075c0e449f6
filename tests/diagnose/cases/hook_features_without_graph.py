"""A forward hook collects features for a distillation loss inside a reentrant checkpoint, so that loss
teaches nothing."""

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

    features = []
    model.body[0].register_forward_hook(lambda module, args, out: features.append(out))  # culprit

    def step():
        features.clear()
        return (
            loss(checkpoint(model.body, model.stem(x), use_reentrant=not fixed)) + features[0].square().mean()
        )

    return model, step
