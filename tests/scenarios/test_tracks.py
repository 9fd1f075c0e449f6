"""A state object that changes between forward and replay. Every backward here runs under the guard."""

from copy import copy

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint

from helpers.models.tracker import TrackFinder, Tracks
from helpers.scenarios.gradients import gradient_error, gradients, same_gradients
from helpers.scenarios.tracks import RunawayBackward, follow, limit_nested_backward

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def step(loop, *, frames=2, pixels=False, seen=None):
    torch.manual_seed(0)
    model, seen = TrackFinder(), [] if seen is None else seen

    def count(module, inputs):
        seen.append(inputs[1].embed.shape[1])
        assert len(seen) < 50, "the guard did not stop a runaway backward"

    model.register_forward_pre_hook(count)
    loss = loop(model, torch.randn(frames, 1, 3, 10, 10, requires_grad=pixels))
    with limit_nested_backward():
        loss.backward()
    return loss.item(), gradients(model)


def loop(look, constant=False):
    return lambda model, images: follow(look, model, images, constant=constant)


def plain(model, image, tracks):
    return model(image, tracks)


def through(prepare=lambda tracks: tracks, reentrant=False, **options):
    return lambda model, image, t: checkpoint(model, image, prepare(t), use_reentrant=reentrant, **options)


def bare(reentrant):
    return lambda model, image, tracks: checkpoint(
        lambda i, embed: model(i, Tracks(embed)), image, tracks.embed, use_reentrant=reentrant
    )


@pytest.mark.parametrize(("frames", "sizes"), [(1, [0, 5]), (2, [0, 5, 10])])
def test_t1_the_replay_reads_the_final_state(frames, sizes):
    seen = []
    with pytest.raises(CheckpointError, match="different metadata"):
        step(loop(through()), frames=frames, seen=seen)
    assert seen == sizes


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("look", [through(copy), through(lambda t: Tracks(t.embed)), bare(False)])
def test_t1_three_fixes(look, constant):
    assert same_gradients(step(loop(look, constant))[1], step(loop(plain, constant))[1])


def test_t2_without_the_check_the_old_message_appears():
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(10x10 and 15x10\)"):
        step(loop(through(determinism_check="none")))


@pytest.mark.parametrize("debug", [False, True])
def test_t3_constant_shapes_are_silently_wrong(debug):
    (loss, found), (plain_loss, right) = step(loop(through(debug=debug), True)), step(loop(plain, True))
    assert loss == pytest.approx(plain_loss) and gradient_error(found, right) > 0.002


def test_t4_a_closure_binds_late():
    def closure(constant):
        def run(model, images):
            tracks, loss = Tracks(torch.zeros(1, 5 * constant, 10)), 0
            for image in images:
                found = checkpoint(lambda i: model(i, tracks), image, use_reentrant=False)  # noqa: B023
                loss = loss + found.abs().mean()
                tracks = Tracks(found[:, -5:] if constant else found)
            return loss

        return run

    with pytest.raises(CheckpointError):
        step(closure(False))
    assert gradient_error(step(closure(True))[1], step(loop(plain, True))[1]) > 0.002


@pytest.mark.parametrize(
    ("look", "pixels", "message"),
    [
        (through(reentrant=True), False, "does not require grad"),
        (through(reentrant=True), True, "Mismatch in shape"),
        (through(copy, reentrant=True), True, "a second time"),
    ],
)
def test_t5_reentrant_does_not_see_into_objects(look, pixels, message):
    with pytest.raises(RuntimeError, match=message):
        step(loop(look), pixels=pixels)


def test_t5_reentrant_is_right_with_the_bare_tensor():
    assert same_gradients(step(loop(bare(True)), pixels=True)[1], step(loop(plain))[1])


def test_t6_the_guard_stops_the_runaway_and_removes_itself():
    seen, before = [], (torch.autograd.backward, torch.autograd.grad)
    with pytest.raises(RunawayBackward, match="might never end"):
        step(loop(through(reentrant=True), True), pixels=True, seen=seen)
    assert len(seen) == 2 + 20 and (torch.autograd.backward, torch.autograd.grad) == before


def test_the_guard_lets_many_checkpoints_in_a_row_pass():
    x = y = torch.ones(2, requires_grad=True)
    for _ in range(50):
        y = checkpoint(torch.neg, y, use_reentrant=True)
    with limit_nested_backward():
        y.sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize(("dimension", "sizes"), [(0, [0, 5, 10]), (1, [0, 3, 4])])
def test_t7_halving_the_batch_drops_nothing_and_halving_the_tracks_does_not_cure(dimension, sizes):
    def run(model, images):
        tracks, loss = Tracks(torch.zeros(1, 0, 10)), 0
        for image in images:
            found = through()(model, image, tracks)
            loss, length = loss + found.abs().mean(), found.shape[dimension]
            tracks.embed = found.narrow(dimension, length // 2, length - length // 2)
        return loss

    seen = []
    with pytest.raises(CheckpointError):
        step(run, seen=seen)
    assert seen == sizes
