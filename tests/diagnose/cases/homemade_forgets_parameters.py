"""A hand-written checkpoint asks only for its input's gradient, so the block's weights get none."""

import torch
from torch import nn

KIND = "audit"
EXPECT = "missing-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return model.body(h)

        @staticmethod
        def backward(ctx, gradient):
            h = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                out = model.body(h)
            if fixed:
                out.backward(gradient)
                return h.grad
            return torch.autograd.grad(out, h, gradient)

    def step():
        return loss(Again.apply(model.stem(x)))  # culprit

    return model, step
