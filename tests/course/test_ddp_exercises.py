"""Plausible wrong answers fail, each with advice that fits. The solutions run in test_notebooks.py."""

import os
from copy import copy, deepcopy
from functools import partial

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from helpers import kit
from helpers.scenarios import ddp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def close_the_ranks():
    yield
    ddp.warm_ranks().close()


class Checkpointed(nn.Module):
    def __init__(self, model, reentrant=False):
        super().__init__()
        self.model, self.reentrant = model, reentrant

    def forward(self, *inputs):
        return checkpoint(self.model, *inputs, use_reentrant=self.reentrant)


def outside(function):
    return partial(checkpoint, function, use_reentrant=False)


def reentrant_block(model):
    model.block = Checkpointed(model.block, True)
    return DDP(model)


def lean_block(model):
    model.block = Checkpointed(model.block)
    return DDP(model)


def look(prepare=lambda tracks: tracks, reentrant=False, **options):
    return lambda model, image, t: checkpoint(model, image, prepare(t), use_reentrant=reentrant, **options)


def runaway(model, image, tracks):
    """Right while the tracks grow, and endless once their number is constant."""
    tracks.first = getattr(tracks, "first", tracks.embed.shape[1])
    if not tracks.first:
        return model(image, tracks)
    return checkpoint(model, image.detach().requires_grad_(), tracks, use_reentrant=True)


@pytest.mark.parametrize(
    ("check", "answer", "advice"),
    [
        (kit.check_distribute, lambda model: outside(DDP(model)), "belongs inside"),
        (kit.check_distribute, lambda model: outside(DDP(model).module), "through the DDP wrapper"),
        (kit.check_distribute, lambda model: Checkpointed(model), "through the DDP wrapper"),
        (kit.check_distribute, lambda model: DDP(model), "The gradients are right, but"),
        (kit.check_distribute, lambda model: DDP(Checkpointed(model, True)), "no tensor argument requires"),
        (kit.check_distribute, lambda model: DDP(Checkpointed(deepcopy(model))), "not a copy"),
        (kit.check_distribute, reentrant_block, "use_reentrant=False"),
        (kit.check_distribute, lambda model: None, "returned `NoneType`"),
        (kit.check_distribute, lambda model: model.backbone, "`AttributeError` (test_ddp_exercises"),
        (kit.check_distribute_ragged, lambda model: DDP(Checkpointed(model)), "left a parameter unused"),
        (kit.check_distribute_ragged, lambda m: DDP(Checkpointed(m), static_graph=True), "promises the same"),
        (kit.check_look, look(), "an object of its own"),
        (kit.check_look, look(determinism_check="none"), "an object of its own"),
        (kit.check_look, look(lambda tracks: kit.Tracks(tracks.embed.detach())), "`detach` cuts"),
        (kit.check_look, look(deepcopy), "deepcopy"),
        (kit.check_look, look(copy, True), "No gradient reaches"),
        (kit.check_look, lambda model, image, tracks: model(image, tracks), "Checkpoint the call"),
        (kit.check_look, lambda model, image, tracks: None, "returned `NoneType`"),
        (kit.check_look, runaway, "might never end"),
        (kit.check_look, lambda model, image, tracks: os._exit(3), "exited with status 3"),
    ],
)
def test_wrong_answers(check, answer, advice):
    mark = check(answer)
    assert mark.status == "failed" and advice in mark.message, mark


def test_right_answers_pass():
    assert kit.check_distribute(lambda model: DDP(Checkpointed(model))).passed
    assert kit.check_distribute(lean_block).passed
    assert kit.check_distribute_ragged(lambda m: DDP(Checkpointed(m), find_unused_parameters=True)).passed
    assert kit.check_look(look(copy)).passed


def test_a_stub_is_not_a_failure():
    def stub(*arguments):
        raise NotImplementedError

    checks = kit.check_distribute, kit.check_distribute_ragged, kit.check_look
    assert {check(stub).status for check in checks} == {"unwritten"}
