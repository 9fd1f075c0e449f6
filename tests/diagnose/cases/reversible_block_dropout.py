"""A reversible block rebuilds its input in backward, but its dropout draws other masks by then."""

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

    f, g = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(0 if fixed else 0.5), nn.Tanh()) for _ in "fg")
    model.f, model.g = f, g

    class Rev(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            a, b = h.chunk(2, 1)
            a = a + f(b)
            b = b + g(a)
            ctx.save_for_backward(out := torch.cat([a, b], 1))
            return out

        @staticmethod
        def backward(ctx, d):
            (a, b), (da, db) = ctx.saved_tensors[0].detach().chunk(2, 1), d.chunk(2, 1)
            with torch.enable_grad():
                a = a.detach().requires_grad_()
                ga = g(a)  # culprit
                ga.backward(db)
            b, da = (b - ga).detach().requires_grad_(), da + a.grad
            with torch.enable_grad():
                f(b).backward(da)
            return torch.cat([da, db + b.grad], 1)

    def step():
        return loss(Rev.apply(model.stem(x)))

    return model, step
