"""A function recomputes in chunks what it ran whole, so its dropout draws other masks."""

import torch
from torch import nn

KIND = "audit"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    model.body.insert(1, nn.Dropout(0 if fixed else 0.5))

    class Chunked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return model.body(h)

        @staticmethod
        def backward(ctx, d):
            out = []
            for part, dp in zip(ctx.saved_tensors[0].chunk(2), d.chunk(2), strict=True):
                part = part.detach().requires_grad_()
                with torch.enable_grad():
                    model.body(part).backward(dp)  # culprit
                out.append(part.grad)
            return torch.cat(out)

    def step():
        return loss(Chunked.apply(model.stem(x)))

    return model, step
