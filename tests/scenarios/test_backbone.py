"""What lesson 01 says about PyTorch, checked on plain PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential

from helpers import track_memory
from helpers.models import Encoder, PyramidNet, sentiment_batch
from helpers.scenarios.gradients import gradient_error, gradients, same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")
MODES = pytest.mark.parametrize("mode", [True, False, None])


def call(mode, function, *args):
    return function(*args) if mode is None else checkpoint(function, *args, use_reentrant=mode)


def learning(parts):
    return [all(p.grad is not None for p in part.parameters()) for part in parts]


def layers(count=6):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def run(model, mode, images, backbone=None):
    model.zero_grad()
    model.head(call(mode, model.neck, *call(mode, backbone or model.backbone, images))).sum().backward()
    return gradients(model)


def first_stage_cut(model, how="no_grad"):
    def backbone(images):
        first, *rest = model.backbone.children()
        maps = [torch.no_grad()(first)(images) if how == "no_grad" else first(images).detach()]
        for stage in rest:
            maps.append(stage(maps[-1]))
        return tuple(maps)

    return backbone


@pytest.fixture
def model():
    return PyramidNet()


@pytest.fixture
def images():
    return torch.randn(2, 3, 32, 32)


def test_a_plain_image_cuts_off_backbone_and_neck_with_only_a_warning(model, images, device):
    model, images = model.to(device), images.to(device)
    with pytest.warns(UserWarning, match="None of the inputs"):
        run(model, True, images)
    assert learning(model.children()) == [False, False, True]
    assert gradient_error(run(model, False, images), run(model, None, images)) < 1e-3


def test_flagging_the_image_works_and_computes_a_needless_gradient(model, images):
    right = run(model, None, images)
    assert same_gradients(run(model, True, images.requires_grad_()), right)
    assert images.grad is not None


def test_without_a_head_the_bug_is_loud(model, images):
    with pytest.raises(RuntimeError, match="does not require grad"):
        call(True, model.backbone, images)[-1].sum().backward()


@pytest.mark.parametrize("how", ["no_grad", "detach"])
def test_an_output_that_needs_no_gradient_is_skipped(model, images, how):
    backbone = first_stage_cut(model, how)
    right = run(model, None, images, backbone)
    assert same_gradients(run(model, True, images.requires_grad_(), backbone), right)
    assert learning(model.backbone.children()) == [False, True, True, True]


def test_a_whole_segment_under_no_grad_fails_only_when_reentrant():
    (frozen, head), x = layers(2), torch.ones(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="none of output has requires_grad"):
        head(call(True, torch.no_grad()(frozen), x)).sum().backward()
    head(call(False, torch.no_grad()(frozen), x)).sum().backward()
    head(call(True, frozen.requires_grad_(False), x)).sum().backward()
    assert learning([frozen, head]) == [False, True]


class NoSkipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, segment, x):
        ctx.segment, ctx.x = segment, x
        return segment(x)

    @staticmethod
    def backward(ctx, *incoming):
        x = ctx.x.detach().requires_grad_()
        torch.autograd.backward(torch.enable_grad()(ctx.segment)(x), incoming)
        return None, x.grad


def test_the_old_error_survives_an_outside_detach_but_not_the_flag(model, images):
    first, *rest = NoSkipping.apply(first_stage_cut(model), images.requires_grad_())
    with pytest.raises(RuntimeError, match="element 0 of tensors does not require grad"):
        model.neck(first.detach(), *rest).sum().backward()
    model.backbone.stage1.requires_grad_(False)
    model.neck(*NoSkipping.apply(model.backbone, images)).sum().backward()
    assert learning(model.backbone.children()) == [False, True, True, True]


@MODES
def test_detaching_outside_does_not_freeze(model, images, mode):
    first, *rest = call(mode, model.backbone, images.requires_grad_())
    model.neck(first.detach(), *rest).sum().backward()
    assert model.backbone.stage1.entry[0].weight.grad.norm() > 0


@MODES
@pytest.mark.parametrize("by_flag", [True, False])
def test_only_the_flag_lets_the_gradient_through(mode, by_flag):
    first, middle, last = net = layers(3)
    frozen = middle.requires_grad_(False) if by_flag else torch.no_grad()(middle)
    call(mode, lambda x: last(frozen(first(x))), torch.ones(2, 4, requires_grad=True)).sum().backward()
    assert learning(net) == [by_flag, False, True]


@pytest.mark.parametrize("sequential", [False, True])
def test_leaving_the_mode_out_is_never_both_silent_and_broken(sequential):
    net, x = layers(), torch.ones(2, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            output = checkpoint_sequential(net, 3, x) if sequential else checkpoint(net, x)
        except (TypeError, ValueError) as error:
            assert "use_reentrant" in str(error)
            return
    (output.sum() + torch.ones((), requires_grad=True)).backward()
    assert all(learning(net)) or any("use_reentrant" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("segments", "learners"), [(1, 6), (2, 3), (3, 2)])
def test_checkpoint_sequential_hides_the_bug(segments, learners):
    for mode, count in (True, learners), (False, 6):
        net = layers()
        checkpoint_sequential(net, segments, torch.ones(2, 4), use_reentrant=mode).sum().backward()
        assert learning(net) == [False] * (6 - count) + [True] * count


def test_flagging_the_output_is_a_false_cure():
    net = layers(1)
    call(True, net, torch.ones(2, 4)).requires_grad_().sum().backward()
    assert learning(net) == [False]


@pytest.mark.parametrize("mode", [True, False])
def test_batchnorm_is_updated_twice_and_dropout_is_replayed(mode):
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    lean, x = copy.deepcopy(plain), torch.randn(8, 4, requires_grad=True)
    for net, how in (plain, None), (lean, mode):
        torch.manual_seed(1)
        call(how, net, x).sum().backward()
    assert same_gradients(gradients(lean), gradients(plain))
    assert (plain[1].num_batches_tracked, lean[1].num_batches_tracked) == (1, 2)


@pytest.mark.parametrize(("mode", "words"), [(True, "in-place operation"), (False, "inplace operation")])
def test_a_segment_must_not_start_in_place(mode, words):
    def backward(inplace):
        net = nn.Sequential(*(part for _ in range(3) for part in (nn.ReLU(inplace), nn.Linear(4, 4))))
        x = torch.randn(2, 4, requires_grad=True) * 1
        checkpoint_sequential(net, 3, x, use_reentrant=mode).sum().backward()
        return learning(net)

    with pytest.raises((RuntimeError, CheckpointError), match=words):
        backward(True)
    assert all(backward(False))


def test_validation_uses_up_the_warning():
    net = layers(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        with torch.no_grad():
            call(True, net, net(torch.ones(2, 4)))
        assert len(caught) == 1
        call(True, net, torch.ones(2, 4))
        assert len(caught) == 1


@pytest.mark.parametrize(
    ("mode", "flagged", "by_no_grad", "by_flag"),
    [(True, False, "FFFF", "FFFF"), (True, True, "TTTT", "TTTT")]
    + [(mode, flagged, "FTTT", "FT"[flagged] + "TTT") for mode in (False, None) for flagged in (False, True)],
)
def test_the_requires_grad_table(model, images, mode, flagged, by_no_grad, by_flag):
    def flags(backbone):
        return "".join("FT"[m.requires_grad] for m in call(mode, backbone, images.requires_grad_(flagged)))

    assert flags(first_stage_cut(model)) == by_no_grad
    model.backbone.stage1.requires_grad_(False)
    assert flags(model.backbone) == by_flag


class TestItChangesInEpochTwo:
    @pytest.mark.parametrize("mode", [True, False])
    def test_a_freeze_left_over_from_validation(self, mode):
        net, (neck,), x = layers(), layers(1), torch.ones(2, 4)
        assert checkpoint_sequential(net, 3, x, use_reentrant=mode).requires_grad
        with torch.no_grad():
            net.requires_grad_(False)
            assert checkpoint_sequential(net, 3, x, use_reentrant=mode).requires_grad_().requires_grad
        features = checkpoint_sequential(net, 3, x, use_reentrant=mode)
        assert not features.requires_grad
        call(mode, neck, features.requires_grad_()).sum().backward()
        assert learning([*net, neck]) == [False] * 6 + [True]

    @pytest.mark.parametrize("mode", [True, False])
    def test_grad_mode_left_off(self, mode):
        with torch.enable_grad():
            torch.set_grad_enabled(False)
            with pytest.raises(RuntimeError, match="does not require grad"):
                checkpoint_sequential(layers(), 3, torch.ones(2, 4), use_reentrant=mode).sum().backward()

    def test_a_stem_that_gets_frozen(self):
        (stem,), net, x = layers(1), layers(), torch.ones(2, 4)
        assert call(True, net, stem(x)).requires_grad
        stem.requires_grad_(False)
        assert not call(True, net, stem(x)).requires_grad
        assert call(False, net, stem(x)).requires_grad
        assert checkpoint_sequential(net, 3, stem(x), use_reentrant=True).requires_grad

    def test_true_during_evaluation(self):
        x = torch.ones(2, 4, requires_grad=True)
        torch.no_grad()
        assert call(True, layers(), x).requires_grad
        with torch.no_grad():
            assert x.view(-1).requires_grad

    def test_checkpoints_that_start_with_train(self):
        net = layers().eval()
        outputs = [call(True if net.train(on).training else None, net, torch.ones(4)) for on in (False, True)]
        assert [output.requires_grad for output in outputs] == [True, False]

    @pytest.mark.parametrize(("mode", "flags"), [(True, [False, True]), (False, [True, True])])
    def test_the_flag_inside_a_segment(self, mode, flags):
        net, seen = layers(1), []

        def segment(x):
            seen.append((hidden := net(x)).requires_grad)
            return hidden.tanh()

        call(mode, segment, torch.ones(4, requires_grad=True)).sum().backward()
        assert seen == flags


class TestIntegerInputs:
    def step(self, model, mode, after=lambda x: x):
        ids, _ = sentiment_batch(32, seed=0)
        model.zero_grad()
        with track_memory() as trace:
            model.head(after(call(mode, model.body, ids)).mean(1)).sum().backward()
        return trace.peak, gradients(model)

    def test_reentrant_is_small_because_the_body_has_no_backward(self):
        model = Encoder()
        plain, _ = self.step(model, None)
        peak, _ = self.step(model, True)
        assert peak < plain / 4 and all(p.grad is None for p in model.body.parameters())

    def test_ids_cannot_require_grad_but_a_dummy_argument_can(self):
        model, (ids, _) = Encoder(), sentiment_batch(32, seed=0)
        with pytest.raises(RuntimeError, match="floating point"):
            ids.requires_grad_()
        _, right = self.step(model, None)
        model.zero_grad()
        words = call(True, lambda ids, _: model.body(ids), ids, torch.ones(1, requires_grad=True))
        model.head(words.mean(1)).sum().backward()
        assert same_gradients(gradients(model), right)

    def test_one_checkpoint_saves_only_if_something_large_follows(self):
        model, more = Encoder(), nn.Sequential(*Encoder().body.layers)
        (plain, right), (whole, found) = self.step(model, None), self.step(model, False)
        assert whole > 0.97 * plain and same_gradients(found, right)
        assert self.step(model, False, more)[0] < 0.6 * self.step(model, None, more)[0]
