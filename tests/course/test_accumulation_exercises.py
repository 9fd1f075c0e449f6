import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from helpers import kit


def assert_mark(mark, words):
    assert mark.passed == words.startswith("gradients equal") and words in mark.message, mark


def each(weight, **options):
    def backward(net, batches):
        count = sum(len(y) for _, y in batches)
        for x, y in batches:
            loss = cross_entropy(net(x), y) * weight(len(y), count, len(batches))
            loss.backward(**options)

    return backward


def one_backward(net, batches):
    outputs = torch.cat([net(x) for x, _ in batches])
    cross_entropy(outputs, torch.cat([y for _, y in batches])).backward()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (each(lambda n, count, k: n / count), "gradients equal"),
        (each(lambda n, count, k: 1 / k), "alike"),
        (each(lambda n, count, k: 1), "alike"),
        (each(lambda n, count, k: n), "131 times the right size"),
        (each(lambda n, count, k: n / count, retain_graph=True), "without `retain_graph`"),
        (one_backward, "A graph lives until its backward"),
        (lambda net, batches: one_backward(net, batches[-1:]), "Every image must count once"),
        (lambda net, batches: None, "Call `backward()`"),
    ],
)
def test_ragged_backward(answer, words):
    assert_mark(kit.check_ragged_backward(answer), words)


def total(logits, targets, weights):
    return cross_entropy(logits, targets, weights, reduction="sum")


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda x, y, w: (total(x, y, w), w[y[y >= 0]].sum()), "gradients equal"),
        (lambda x, y, w: (total(x, y, w), (y >= 0).sum()), "22: the real tokens"),
        (lambda x, y, w: (total(x, y, w), len(y)), "48: all tokens"),
        (lambda x, y, w: (total(x, y, w), w.sum()), "not the right total"),
        (lambda x, y, w: (total(x, y, w), w.cpu()[y.cpu()].sum()), "Padding, -100, is no class"),
        (lambda x, y, w: (total(x, y, None), w[y[y >= 0]].sum()), "with the weights in it"),
        (lambda x, y, w: (cross_entropy(x, y, w), w[y[y >= 0]].sum()), "must be a sum"),
        (lambda x, y, w: (total(x, y, w) / w[y[y >= 0]].sum(), 1), "must be a sum"),
        (total, "(summed loss, count)"),
    ],
)
def test_weighted_loss(answer, words):
    assert_mark(kit.check_weighted_loss(answer), words)


def tight(size, reentrant, divide=True):
    def backward(chain, images):
        for x in images.split(size):
            share = len(x) / len(images) if divide else 1
            for block in chain:
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            (x.square().mean() * share).backward()

    return backward


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (tight(1, False), "gradients equal"),
        (tight(1, None), "Neither trick is enough"),
        (tight(3, False), "Neither trick is enough"),
        (tight(1, False, divide=False), "3 times the right size"),
        (tight(1, True), "does not require grad"),
        (lambda chain, images: None, "Call `backward()`"),
    ],
)
def test_tight_backward(answer, words):
    assert_mark(kit.check_tight_backward(answer), words)
