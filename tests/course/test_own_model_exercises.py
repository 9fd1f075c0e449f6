"""Plausible wrong answers fail, each with advice that fits. The solutions run in test_notebooks.py."""

import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from helpers import kit

pytestmark = pytest.mark.slow


def shaken(draw, checkpoints=True):
    def blend(layer, words):
        return layer(words * (0.5 + draw()))

    def forward(model, ids):
        words = model.body.embedding(ids)
        for layer in model.body.layers:
            words = (
                checkpoint(blend, layer, words, use_reentrant=False) if checkpoints else blend(layer, words)
            )
        return model.head(words.mean(1))

    return forward


def accumulated(parts=4, inside=None, after=None):
    def update(model, ids, labels):
        for some_ids, some_labels in zip(ids.chunk(parts), labels.chunk(parts), strict=True):
            (cross_entropy(model(some_ids), some_labels) / parts).backward()
            if inside:
                clip_grad_norm_(model.parameters(), inside)
        if after:
            clip_grad_norm_(model.parameters(), after)

    return update


def logging(average, keep=None):
    def loop(model, batches):
        optimizer, confidence, kept = torch.optim.SGD(model.parameters(), lr=0.01), 0.5, []
        for ids, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(ids), labels).backward()
            optimizer.step()
            kept.append(keep and keep(model, ids))
            confidence = average(confidence, model(ids).softmax(1).amax(1).mean())
        return confidence

    return loop


def average(old, new):
    return 0.9 * old + 0.1 * new.item()


@pytest.mark.parametrize(
    ("check", "answer", "advice"),
    [
        (kit.check_first_patient, shaken(random.random), "Run `audit`"),
        (kit.check_first_patient, shaken(lambda: 0.5), "random scaling has gone"),
        (kit.check_first_patient, shaken(random.random, checkpoints=False), "Keep a checkpoint"),
        (kit.check_first_patient, lambda model, ids: None, "Return the head's logits"),
        (kit.check_second_patient, accumulated(inside=0.1), "Run `compare`"),
        (kit.check_second_patient, accumulated(inside=0.025, after=0.1), "Run `compare`"),
        (kit.check_second_patient, accumulated(), "Run `compare`"),
        (kit.check_second_patient, accumulated(parts=1, after=0.1), "each micro-batch"),
        (kit.check_third_patient, logging(lambda old, new: 0.9 * old + 0.1 * new), "outlives its step"),
        (kit.check_third_patient, logging(average, lambda model, ids: model(ids)), "outlives its step"),
        (kit.check_third_patient, logging(lambda old, new: new.item()), "same running average"),
        (kit.check_third_patient, lambda model, batches: 0.5, "training itself"),
    ],
)
def test_wrong_answers(check, answer, advice):
    mark = check(answer)
    assert mark.status == "failed" and advice in mark.message


def test_other_right_answers():
    assert kit.check_first_patient(shaken(lambda: torch.rand(()).item())).passed
    assert kit.check_third_patient(logging(average)).passed
    assert kit.check_third_patient(logging(lambda old, new: 0.9 * old + 0.1 * new.detach())).passed
