"""Right and wrong answers to lesson 06's exercises."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from marks import judge, table
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from helpers import accumulate, kit

pytestmark = pytest.mark.slow
lean = partial(checkpoint, use_reentrant=False)
PRIVATE = random.Random(1)


def shaken(draw=random.random, where="outside", call=lean, embed=lambda words: words, layers=slice(None)):
    def forward(model, ids):
        words, once = embed(model.body.embedding(ids)), 0.5 + draw()
        for layer in model.body.layers[layers]:
            if where == "inside":
                words = call(lambda layer, w: layer(w * (0.5 + draw())), layer, words)
            elif where == "after":
                words = call(layer, words) * (0.5 + draw())
            else:
                words = call(layer, words * (once if where == "once" else 0.5 + draw()))
        return model.head(words.mean(1))

    return forward


def accumulated(parts=4, inside=None, after=0.1, divide=True, clear=False):
    def update(model, ids, labels):
        for some_ids, some_labels in zip(ids.chunk(parts), labels.chunk(parts), strict=True):
            if clear:
                model.zero_grad()
            (cross_entropy(model(some_ids), some_labels) / (parts if divide else 1)).backward()
            if inside:
                clip_grad_norm_(model.parameters(), inside)
        if after:
            clip_grad_norm_(model.parameters(), after)

    return update


def with_accumulate(model, ids, labels):
    batches = zip(ids.split(20), labels.split(20), strict=True)
    accumulate(model, batches, lambda b: (cross_entropy(model(b[0]), b[1], reduction="sum"), len(b[1])))
    clip_grad_norm_(model.parameters(), 0.1)


def with_checkpoints(model, ids, labels):
    words = model.body.embedding(ids)
    for layer in model.body.layers:
        words = lean(layer, words)
    cross_entropy(model.head(words.mean(1)), labels).backward()
    clip_grad_norm_(model.parameters(), 0.1)


def one_backward(model, ids, labels):
    cross_entropy(torch.cat([model(part) for part in ids.chunk(4)]), labels).backward()
    clip_grad_norm_(model.parameters(), 0.1)


def logging(average=lambda old, new: 0.9 * old + 0.1 * new.item(), keep=None, clear="before", lr=0.01):
    def loop(model, batches):
        optimizer, confidence, kept = torch.optim.SGD(model.parameters(), lr=lr), 0.5, []
        for ids, labels in batches:
            if clear == "before":
                optimizer.zero_grad()
            cross_entropy(model(ids), labels).backward()
            optimizer.step()
            if clear == "after":
                optimizer.zero_grad()
            kept.append(keep and keep(model, ids))
            confidence = average(confidence, model(ids).softmax(1).amax(1).mean())
        return confidence

    return loop


CASES = table(
    kit.check_first_patient,
    {
        "drawn outside": shaken(),
        "drawn by torch": shaken(lambda: torch.rand(()).item(), "inside"),
        "NumPy's generator": shaken(np.random.rand),
        "a private generator": shaken(PRIVATE.random, call=partial(checkpoint, use_reentrant=True)),
    },
    {
        "unchanged": (shaken(where="inside"), "Python's `random`", "random"),
        "NumPy inside": (shaken(np.random.rand, "inside"), "`numpy.random`", "random"),
        "dropped": (shaken(lambda: 0.5), "`body.layers.0` is not scaled"),
        "moved": (shaken(where="after"), "`body.layers.0` is not scaled"),
        "one for all": (shaken(where="once"), "share one random number"),
        "seeded": (shaken(lambda: random.Random(0).random(), "inside"), "in every call"),
        "another range": (shaken(lambda: random.random() + 2), "outside 0.5 to 1.5"),
        "embedding detached": (shaken(embed=torch.detach), "`body.embedding`", "cut"),
        "a layer skipped": (shaken(layers=slice(5)), "never runs `body.layers.5`"),
        "no checkpoint": (shaken(call=lambda layer, w: layer(w)), "100%", "no checkpoint"),
        "no return": (lambda model, ids: None, "Return the logits"),
    },
)
CASES += table(
    kit.check_second_patient,
    {"clipped once": accumulated(), "accumulate": with_accumulate, "checkpoints": with_checkpoints},
    {
        "unchanged": (accumulated(inside=0.1, after=None), "differ", "changed between"),
        "clipped to a quarter": (accumulated(inside=0.025), "differ", "changed between"),
        "not clipped": (accumulated(after=None), "have not been clipped"),
        "another norm": (accumulated(after=0.05), "is 0.05, and should be 0.1"),
        "undivided": (accumulated(divide=False), "too small to be clipped"),
        "cleared": (accumulated(clear=True), "differ", "cleared between"),
        "uneven": (accumulated(parts=3), "from 20 to 22"),
        "one batch": (accumulated(parts=1), "given 64 samples", "large"),
        "one backward": (one_backward, "4 forward passes", "together"),
    },
)
CASES += table(
    kit.check_third_patient,
    {
        "item": logging(),
        "detach": logging(lambda old, new: 0.9 * old + 0.1 * new.detach()),
        "zero_grad after step": logging(clear="after"),
        "a NumPy scalar": logging(lambda old, new: np.float32(0.9 * old + 0.1 * new.item())),
        "one old graph": logging(lambda old, new: 0.9 * float(old) + 0.1 * new),
    },
    {
        "unchanged": (
            logging(lambda old, new: 0.9 * old + 0.1 * new),
            "`confidence` is computed from its own",
        ),
        "a log of outputs": (logging(keep=lambda model, ids: model(ids)), "`kept` keeps"),
        "the last value": (logging(lambda old, new: new.item()), "running average"),
        "no zero_grad": (logging(clear=None), "never cleared"),
        "another rate": (logging(lr=0.02), "The weights move"),
        "no training": (lambda model, batches: 0.5, "do not change"),
        "no return": (logging(lambda old, new: None), "returned `NoneType`"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
