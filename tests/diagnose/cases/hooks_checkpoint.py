"""A checkpoint written with saved-tensor hooks does not rewind the generator for dropout."""

import itertools

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

KIND = "audit"
EXPECT = "wrong-gradient"


def build(fixed: bool):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "body": body, "head": nn.Linear(8, 1)})
    x = torch.randn(16, 8)

    def loss(h):
        return model.head(h).square().mean()

    model.body.insert(1, nn.Dropout())

    def recompute(function, h):
        saved, count, state = [], itertools.count(), torch.get_rng_state()

        def unpack(index):
            if not saved:
                with (
                    torch.enable_grad(),
                    torch.random.fork_rng([]),
                    saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None),
                ):
                    if fixed:
                        torch.set_rng_state(state)
                    function(h.detach().requires_grad_())  # culprit
            return saved[index]

        with saved_tensors_hooks(lambda _: next(count), unpack):
            return function(h)

    def step():
        return loss(recompute(model.body, model.stem(x)))

    return model, step
