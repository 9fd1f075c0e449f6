"""Right and wrong answers to lesson 04's exercises."""

from functools import partial

import pytest
import torch
from marks import judge, table
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import accumulate, kit

pytestmark = pytest.mark.slow
lean = partial(checkpoint, use_reentrant=False)


def each(weight=lambda n, count, k: n / count, clear=False, some=slice(None), **options):
    def backward(net, batches):
        count = sum(len(y) for _, y in batches)
        for x, y in batches[some]:
            if clear:
                net.zero_grad()
            loss = cross_entropy(net(x), y) * weight(len(y), count, len(batches))
            loss.backward(**options)

    return backward


def divide_afterwards(net, batches):
    each(lambda n, count, k: n)(net, batches)
    for parameter in net.parameters():
        parameter.grad /= sum(len(y) for _, y in batches)


def with_accumulate(net, batches):
    accumulate(net, batches, lambda b: (cross_entropy(net(b[0]), b[1], reduction="sum"), len(b[1])))


def concatenated(call):
    def backward(net, batches):
        outputs = torch.cat([call(net, x) for x, _ in batches])
        cross_entropy(outputs, torch.cat([y for _, y in batches])).backward()

    return backward


def joined(net, batches):
    each()(net, [[torch.cat(parts) for parts in zip(*batches, strict=True)]])


def dedented(net, batches):
    for x, y in batches:
        loss = cross_entropy(net(x), y, reduction="sum") / 131
    loss.backward()


def with_a_step(net, batches):
    each()(net, batches)
    torch.optim.SGD(net.parameters(), lr=0.1).step()


def total(logits, targets, weights):
    return cross_entropy(logits, targets, weights, reduction="sum")


def count(targets, weights):
    return weights[targets[targets >= 0]].sum()


def token_by_token(logits, targets, weights):
    real = targets != -100
    each = weights[targets[real]]
    return (
        each * nll_loss(logits[real].log_softmax(1), targets[real], reduction="none")
    ).sum(), each.sum().item()


def tight(size=1, call=lean, divide=True, square=torch.square, some=slice(None)):
    def backward(chain, images):
        for x in images.split(size)[some]:
            share = len(x) / len(images) if divide else 1
            for block in chain:
                x = call(block, x)
            (square(x).mean() * share).backward()

    return backward


def sequential(chain, images):
    def loss_fn(x):
        x = checkpoint_sequential(chain, 4, x, use_reentrant=False)
        return x.square().sum(), x.numel()

    accumulate(chain, images.split(1), loss_fn)


def one_backward(chain, images):
    losses = []
    for x in images.split(1):
        for block in chain:
            x = lean(block, x)
        losses.append(x.square().mean())
    torch.stack(losses).mean().backward()


def one_segment(chain, images):
    for x in images.split(1):
        (lean(chain, x).square().mean() / len(images)).backward()


reentrant = partial(checkpoint, use_reentrant=True)
CASES = table(
    kit.check_ragged_backward,
    {"weighted means": each(), "divided afterwards": divide_afterwards, "accumulate": with_accumulate},
    {
        "mean of means": (each(lambda n, count, k: 1 / k), "mean of the means"),
        "sum of means": (each(lambda n, count, k: 1), "sum of the means"),
        "undivided sums": (each(lambda n, count, k: n), "131 times the right size"),
        "retained": (each(retain_graph=True), "Leave `retain_graph` out", "retained"),
        "concatenated": (concatenated(lambda net, x: net(x)), "7 forward passes", "together"),
        "concatenated checkpoints": (concatenated(lean), "7 forward passes", "together"),
        "joined": (joined, "given 131 samples", "large"),
        "cleared": (each(clear=True), "differ", "cleared between"),
        "the last left out": (each(some=slice(-1)), "is run on 129", "samples"),
        "divided twice": (each(lambda n, count, k: 1 / count), "mean, and not its sum"),
        "backward after the loop": (dedented, "on only 1 of them"),
        "an update": (with_a_step, "changes the weights"),
        "no backward": (lambda net, batches: [net(x) for x, _ in batches], "No gradient", "no backward"),
    },
)
CASES += table(
    kit.check_weighted_loss,
    {
        "sum and weights": lambda x, y, w: (total(x, y, w), count(y, w)),
        "token by token": token_by_token,
        "weights normalised": lambda x, y, w: (total(x, y, w / w.sum()), count(y, w / w.sum())),
    },
    {
        "real tokens": (lambda x, y, w: (total(x, y, w), (y >= 0).sum()), "22, the number of real tokens"),
        "all tokens": (lambda x, y, w: (total(x, y, w), len(y)), "48, the number of tokens"),
        "all weights": (lambda x, y, w: (total(x, y, w), w.sum()), "every class's weight"),
        "padding as class 0": (lambda x, y, w: (total(x, y, w), w[y.clamp(min=0)].sum()), "as class 0"),
        "indexed with padding": (lambda x, y, w: (total(x, y, w), w[y].sum()), "Padding, -100, is no class"),
        "no weights": (lambda x, y, w: (total(x, y, None), count(y, w)), "leave the weights out"),
        "the mean": (lambda x, y, w: (cross_entropy(x, y, w), count(y, w)), "loss is nan"),
        "mean times count": (lambda x, y, w: (cross_entropy(x, y, w) * count(y, w), count(y, w)), "is nan"),
        "no count": (total, "(summed loss, count)"),
    },
)
CASES += table(
    kit.check_tight_backward,
    {
        "each block": tight(),
        "accumulate and segments": sequential,
        "reentrant": tight(call=lambda block, x: reentrant(block, x.requires_grad_())),
    },
    {
        "no checkpoint": (tight(call=lambda block, x: block(x)), "The target is 75%", "no checkpoint"),
        "all images": (tight(3), "given 3 samples", "large"),
        "one backward": (one_backward, "3 forward passes", "together"),
        "one segment": (one_segment, "`block1`", "long segment"),
        "undivided": (tight(divide=False), "3 times the right size"),
        "reentrant on images": (tight(call=reentrant), "does not require grad", "unlinked"),
        "one image": (tight(some=slice(1)), "is run on 1.", "samples"),
        "counts images": (tight(square=lambda x: x.square().sum()), "65,536 outputs"),
        "no square": (tight(square=torch.abs), "The gradients differ"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
