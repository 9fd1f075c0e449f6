"""Right and wrong answers to lesson 02's exercises."""

import os
from copy import copy, deepcopy
from functools import partial

import pytest
import torch
from marks import judge, table
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from helpers import kit
from helpers.scenarios import ddp

pytestmark = pytest.mark.slow
lean, reentrant = partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)


@pytest.fixture(scope="module", autouse=True)
def close_the_ranks():
    yield
    ddp.warm_ranks().close()


class Checkpointed(nn.Module):
    def __init__(self, model, call=lean):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


class Misspelt(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def foward(self, *inputs):
        return lean(self.model, *inputs)


def wrapped(call=lean, freeze=None, **flags):
    def distribute(model):
        if freeze:
            model.get_submodule(freeze).requires_grad_(False)
        return DDP(Checkpointed(model, call), **flags)

    return distribute


def block_only(call=lean, **flags):
    def distribute(model):
        model.block = Checkpointed(model.block, call)
        return DDP(model, **flags)

    return distribute


def patched(**flags):
    def distribute(model):
        model.forward = partial(lean, model.forward)
        return DDP(model, **flags)

    return distribute


def detaching(model, frame, previous):
    return lean(model, frame, previous if previous is None else previous.detach())


def always_uses_recall(model, frame, previous):
    return lean(model, frame, previous) + 0 * sum(p.sum() for p in model.recall.parameters())


def look(prepare=lambda tracks: tracks, call=lean, **options):
    return lambda model, image, tracks: call(model, image, prepare(tracks), **options)


def bare_tensor(call):
    def answer(model, image, tracks):
        image = image.detach().requires_grad_(call is reentrant)
        return call(lambda image, embed: model(image, kit.Tracks(embed)), image, tracks.embed)

    return answer


def runaway(model, image, tracks):
    """Right while the tracks grow, and endless once their number is constant."""
    tracks.first = getattr(tracks, "first", tracks.embed.shape[1])
    if not tracks.first:
        return model(image, tracks)
    return reentrant(model, image.detach().requires_grad_(), tracks)


FIND = {"find_unused_parameters": True}
CASES = table(
    kit.check_distribute,
    {
        "a module around it": wrapped(),
        "the block alone": block_only(),
        "forward replaced": patched(),
        "reentrant, static graph": block_only(reentrant, static_graph=True),
    },
    {
        "around the wrapper": (
            lambda model: partial(lean, DDP(model)),
            "backward pass raised",
            "wrapper replayed",
        ),
        "around its module": (
            lambda model: partial(lean, DDP(model).module),
            "No DDP wrapper",
            "not averaged",
        ),
        "no DDP": (Checkpointed, "No DDP wrapper", "not averaged"),
        "no checkpoint": (DDP, "100%", "no checkpoint"),
        "reentrant": (wrapped(reentrant), "does not require grad", "unlinked"),
        "reentrant block": (block_only(reentrant), "ready only once", "inner backward"),
        "previous detached": (wrapped(detaching), "`detach` (test_ddp_exercises.py", "cut"),
        "previous dropped": (wrapped(lambda model, frame, _: lean(model, frame, None)), "without `previous`"),
        "a copy": (lambda model: wrapped()(deepcopy(model)), "that it is given", "not used"),
        "misspelt forward": (
            lambda model: DDP(Misspelt(model)),
            "`NotImplementedError` (test_ddp_exercises.py, line",
        ),
        "no return": (lambda model: None, "returned `NoneType`"),
        "a typo": (lambda model: model.backbone, "`AttributeError` (test_ddp_exercises.py, line"),
    },
)
CASES += table(
    kit.check_distribute_ragged,
    {
        "the flag": wrapped(**FIND),
        "the block alone": block_only(**FIND),
        "always used": wrapped(always_uses_recall),
    },
    {
        "no flag": (wrapped(), "does not use `recall`", "not averaged", "unused"),
        "static graph": (wrapped(static_graph=True), "does not use `recall`", "not averaged", "static"),
        "both flags": (wrapped(static_graph=True, **FIND), "does not use `recall`", "not averaged", "static"),
        "recall frozen": (wrapped(freeze="recall"), "frozen `recall`", "frozen"),
        "no checkpoint": (partial(DDP, **FIND), "100%", "no checkpoint"),
        "reentrant block": (block_only(reentrant, **FIND), "ready only once", "inner backward"),
        "around the wrapper": (lambda model: partial(lean, DDP(model, **FIND)), "raised", "wrapper replayed"),
    },
)
CASES += table(
    kit.check_look,
    {"a copy": look(copy), "the bare tensor": bare_tensor(lean), "reentrant": bare_tensor(reentrant)},
    {
        "the same object": (look(), "different metadata", "changed object"),
        "unchecked": (look(determinism_check="none"), "`tracks.embed`", "changed object"),
        "detached": (look(lambda tracks: kit.Tracks(tracks.embed.detach())), "`detach` (test_ddp", "cut"),
        "deepcopy": (look(deepcopy), "deepcopy"),
        "reentrant, a copy": (look(copy, reentrant), "No gradient is left", "unlinked"),
        "no checkpoint": (lambda model, image, tracks: model(image, tracks), "100%", "no checkpoint"),
        "zeros": (look(lambda tracks: kit.Tracks(torch.zeros_like(tracks.embed))), "new tracks differ"),
        "no return": (lambda model, image, tracks: None, "returned `NoneType`"),
        "runaway": (runaway, "might never end", "changed object"),
        "exits": (lambda model, image, tracks: os._exit(3), "exited with status 3"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)


def test_a_stub_is_not_a_failure():
    def stub(*arguments):
        raise NotImplementedError

    checks = kit.check_distribute, kit.check_distribute_ragged, kit.check_look
    assert {check(stub).status for check in checks} == {"unwritten"}
