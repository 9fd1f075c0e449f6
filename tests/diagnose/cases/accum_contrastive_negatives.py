"""A contrastive loss holds each sample against the rest of its batch, and a micro-batch has fewer of them."""

import torch
import torch.nn.functional as F
from torch import nn

KIND = "compare"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    x, y = torch.randn(16, 5), torch.randint(3, (16,))
    keys = F.one_hot(y, 3) + torch.randn(16, 3)

    def contrast(queries, keys):
        return F.cross_entropy(queries @ keys.T, torch.arange(len(keys)))  # culprit

    def reference(model):
        contrast(model(x), keys).backward()

    def candidate(model):
        if fixed:
            contrast(torch.cat([model(xs) for xs in x.chunk(4)]), keys).backward()
        else:
            for xs, ks in zip(x.chunk(4), keys.chunk(4)):
                (contrast(model(xs), ks) / 4).backward()

    return model, reference, candidate
