"""Right and wrong answers to lesson 07's exercises."""

import numpy as np
import pytest
import torch
from marks import judge, table
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from helpers import kit

pytestmark = pytest.mark.slow


def fixed(size=lambda p: p.nbytes, trained=4, frozen=1, weights=lambda model: model.parameters()):
    return lambda model: sum(size(p) * (trained if p.requires_grad else frozen) for p in weights(model))


def allocating(free=max, gives_back=lambda blocks: not any(used for _, used in blocks), driver=1):
    def can_allocate(segments, unreserved, request):
        block = free([0] + [size for blocks in segments for size, used in blocks if not used])
        returned = sum(size for blocks in filter(gives_back, segments) for size, used in blocks if not used)
        return request <= max(block, driver * unreserved + returned)

    return can_allocate


def chunks(
    rows=128, call=checkpoint, reduction="sum", divide=lambda count, parts: count, use=lambda h: h, **how
):
    def loss(head, hidden, labels):
        def one(x, y):
            return cross_entropy(head(x), y, reduction=reduction)

        parts = list(zip(use(hidden).split(rows), labels.split(rows), strict=True))
        total = sum(call(one, *part, **{"use_reentrant": False} | how) for part in parts)
        return total / divide(len(labels), len(parts))

    return loss


def head_outside(head, hidden, labels):
    parts = zip(head(hidden).split(128), labels.split(128), strict=True)
    losses = [checkpoint(cross_entropy, x, y, reduction="sum", use_reentrant=False) for x, y in parts]
    return sum(losses) / len(labels)


def late_labels(head, hidden, labels):
    def summed(x, y):
        return cross_entropy(head(x), y, reduction="sum")

    total = 0
    for x, y in zip(hidden.split(100), labels.split(100), strict=True):
        total = total + checkpoint(lambda x: summed(x, y), x, use_reentrant=False)  # noqa: B023
    return total / len(labels)


CASES = table(
    kit.check_fixed_bytes,
    {
        "nbytes": fixed(),
        "a tensor": lambda model: torch.tensor(fixed()(model)),
        "a float": fixed(lambda p: float(p.numel() * p.element_size())),
    },
    {
        "no averages": (fixed(trained=2), "For a float32 model"),
        "counts numbers": (fixed(torch.numel), "For a float32 model"),
        "four bytes": (fixed(lambda p: 4 * p.numel()), "bfloat16"),
        "frozen like the rest": (fixed(frozen=4), "first layer is frozen"),
        "frozen left out": (fixed(frozen=0), "first layer is frozen"),
        "shared twice": (fixed(weights=lambda m: [p for one in m for p in one.parameters()]), "share"),
        "nothing": (lambda model: None, "Return the number"),
    },
)
CASES += table(
    kit.check_can_allocate,
    {
        "largest block": allocating(),
        "numpy": allocating(np.max),
        "sorted": allocating(lambda sizes: sorted(sizes)[-1]),
    },
    {
        "blocks add up": (allocating(sum), "runs out of memory"),
        "any free block goes back": (allocating(gives_back=lambda blocks: True), "runs out of memory"),
        "nothing goes back": (allocating(gives_back=lambda blocks: False), "a new segment"),
        "no driver": (allocating(driver=0), "a new segment"),
        "no reuse": (allocating(min), "a free block"),
        "one too small": (allocating(lambda sizes: max(sizes) - 1), "a free block"),
        "always": (lambda *_: True, "runs out of memory"),
        "words": (lambda *_: "yes", "True or False"),
    },
)
CASES += table(
    kit.check_chunked_loss,
    {
        "sums": chunks(),
        "reentrant": chunks(use_reentrant=True),
        "small chunks": chunks(10),
    },
    {
        "no checkpoint": (chunks(call=lambda f, *args, **_: f(*args)), "kept from the forward pass"),
        "one chunk": (chunks(1000), "rebuilt by a replay"),
        "head outside": (head_outside, "The target is 25%"),
        "undivided": (chunks(divide=lambda count, parts: 1), "the sum, not the mean"),
        "means of ragged chunks": (chunks(reduction="mean", divide=lambda count, parts: parts), "differ"),
        "detached": (chunks(use=torch.detach), "No gradient", "cut"),
        "late labels": (late_labels, "Expected input batch_size (100)"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
