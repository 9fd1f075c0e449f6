import copy
import itertools
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import (
    CheckpointFunction,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from autograd_clinic._text import size_text
from autograd_clinic.observe import CheckpointsOff, listening
from helpers import audit, track_memory

lean = partial(checkpoint, use_reentrant=False)
reentrant = partial(checkpoint, use_reentrant=True)
MODES = pytest.mark.parametrize("call", [lean, reentrant], ids=["non-reentrant", "reentrant"])


def block(*extra):
    return nn.Sequential(nn.Linear(8, 8), *extra, nn.Tanh(), nn.Linear(8, 8))


def net(*extra):
    return nn.ModuleDict({"stem": nn.Linear(8, 8), "body": block(*extra), "head": nn.Linear(8, 8)})


def audited(model, middle):
    x = torch.randn(16, 8, device=model.stem.weight.device)
    return audit(model, lambda: model.head(middle(model.stem(x))).float().square().mean())


def only(report, code):
    assert [finding.code for finding in report.findings] == [code], report
    return report.findings[0]


selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
STYLES = {
    "by name": lambda m: lambda x: checkpoint(m, x, use_reentrant=False),
    "by module": lambda m: lambda x: torch.utils.checkpoint.checkpoint(m, x, use_reentrant=True),
    "partial": lambda m: partial(lean, m),
    "keywords": lambda m: lambda x: lean(m, input=x),
    "sequential": lambda m: partial(checkpoint_sequential, m, 2, use_reentrant=False),
    "reentrant sequential": lambda m: partial(checkpoint_sequential, m, 2, use_reentrant=True),
    "nested": lambda m: partial(lean, lambda x: lean(m, x).sin()),
    "reentrant in non-reentrant": lambda m: partial(lean, lambda x: reentrant(m, x).sin()),
    "non-reentrant in reentrant": lambda m: partial(reentrant, lambda x: lean(m, x).sin()),
    "reentrant in reentrant": lambda m: partial(reentrant, lambda x: reentrant(m, x).sin()),
    "wrapper": checkpoint_wrapper,
    "reentrant wrapper": lambda m: checkpoint_wrapper(m, CheckpointImpl.REENTRANT),
    "selective": lambda m: partial(lean, m, context_fn=selective),
    "composable": composable,
    "apply": lambda m: lambda x: CheckpointFunction.apply(m, True, x),
    "compiled": lambda m: torch.compile(lambda x: lean(m, x), backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("style", STYLES)
def test_every_style_is_switched_off_passes_when_healthy_and_is_caught_when_not(style, device):
    model, runs = net(nn.Dropout()).to(device), []
    middle = STYLES[style](model.body)
    assert (report := audited(model, middle)).ok, report
    if style != "compiled":
        model.body[0].register_forward_pre_hook(lambda *_: runs.append(1))
        with listening(CheckpointsOff()):
            middle(torch.ones(2, 8, device=device, requires_grad=True)).sum().backward()
        assert len(runs) == 1
    model = net(nn.BatchNorm1d(8)).to(device)
    assert "body.1.running_mean" in only(audited(model, STYLES[style](model.body)), "buffer-drift").parameters


@MODES
@pytest.mark.parametrize("precision", ["float64", "bfloat16", "autocast"])
@pytest.mark.parametrize("seed", range(3))
def test_awkward_but_healthy_models_raise_no_alarm(call, precision, seed):
    torch.manual_seed(seed)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)  # its key bias has no effect
    model = nn.ModuleDict(
        {
            "sparse": nn.Embedding(30, 16, sparse=True),
            "tied": nn.Embedding(30, 16),
            "layer": layer,
            "frozen": nn.Linear(16, 16).requires_grad_(False),
            "unused": nn.Linear(2, 2),
            "tiny": nn.Linear(16, 16),
        }
    )
    model.to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    ids = torch.randint(30, (4, 9))

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            h = model.sparse(ids) + model.tied(ids) * random.random() + np.random.rand()
            for _ in range(3):
                h = h + call(lambda t: model.frozen(layer(t)) + 1e-12 * model.tiny(t), h)
            return nn.functional.cross_entropy((h @ model.tied.weight.T).flatten(0, 1).float(), ids.flatten())

    assert (report := audit(model, step)).ok, report


@MODES
def test_values_kept_for_a_log_are_not_running_state(call):
    model = net()

    def segment(h, index):
        out = model.body(h)
        model.last, model.index, model.size = out.detach(), index, out.norm().item()
        model.clock = time.perf_counter()
        return out.tanh()

    def middle(h):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().double(), lambda t: t.float()):
            for index in range(3):
                h = call(segment, h, index)
        return h

    assert (report := audited(model, middle)).ok, report


def test_the_saving_is_the_probes():
    model, x = nn.Sequential(*(block() for _ in range(6))), torch.randn(4096, 8)
    peaks = []
    for segments in 3, 1:
        model.zero_grad()
        with track_memory() as trace:
            (loss := checkpoint_sequential(model, segments, x, use_reentrant=False).sum()).backward()
        peaks.append(size_text(trace.peak))
        del loss
    report = audit(model, lambda: checkpoint_sequential(model, 3, x, use_reentrant=False).sum())
    assert f"{peaks[0]}, against {peaks[1]} without" in " ".join(report.notes)


class TestCauses:
    def test_a_cut_off_loss(self):
        model = block()
        report = audit(model, lambda: reentrant(model, torch.ones(2, 8)).sum())
        assert [finding.code for finding in report.findings] == ["missing-gradient", "step-fails"]
        assert report.findings[0].parameters == [name for name, _ in model.named_parameters()]

    def test_integer_inputs(self):
        model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 1))
        report = audit(model, lambda: model[1](reentrant(model[0], torch.arange(5))).sum())
        assert "integers" in only(report, "missing-gradient").message

    def test_outputs_in_a_dict(self):
        model = net()
        report = audited(model, lambda h: reentrant(lambda t: {"out": model.body(t)}, h)["out"])
        assert "inside a `dict`" in only(report, "missing-gradient").message

    @MODES
    @pytest.mark.parametrize("source", ["numpy", "torch.Generator"])
    def test_random_numbers_from_elsewhere(self, call, source):
        model, generator = net(), torch.Generator()

        def noisy(h):
            if source == "numpy":
                return model.body(h * torch.from_numpy(np.random.rand(8)).float())
            return model.body(h * torch.rand(8, generator=generator))

        message = only(audited(model, partial(call, noisy)), "wrong-gradient").message
        assert "random numbers differed" in message and source in message

    def test_a_small_fault_under_bfloat16(self):
        model = net()
        noisy = lambda h: model.body(h * (1 + 0.06 * next(signs)))  # noqa: E731

        def middle(h):
            nonlocal signs
            signs = iter([0, 0.5])
            with torch.autocast("cpu", torch.bfloat16):
                return lean(noisy, h).float()

        signs = None
        only(audited(model, middle), "wrong-gradient")

    def test_a_loop_variable_that_is_a_number(self):
        model = net()

        def middle(h):
            for scale in 1.0, 2.0:
                h = lean(lambda t: model.body(t * scale), h)  # noqa: B023
            return h

        assert "`scale`" in only(audited(model, middle), "wrong-gradient").message

    def test_an_overwritten_input(self):
        model = net()
        report = audited(model, partial(lean, nn.Sequential(nn.ReLU(inplace=True), model.body)))
        assert "overwritten" in only(report, "step-fails").message

    def test_a_whole_segment_under_no_grad(self):
        model = net()
        assert (
            "no_grad"
            in only(audited(model, partial(reentrant, torch.no_grad()(model.body))), "step-fails").message
        )

    def test_a_captured_tensor_with_a_history(self):
        model = net()

        def middle(h):
            bias = h.sin()
            return reentrant(lambda t: model.body(t) + bias, h) + bias

        assert "not one of its own arguments" in only(audited(model, middle), "step-fails").message

    def test_an_error_of_the_users_own_is_not_blamed_on_checkpoints(self):
        model = net()
        finding = only(audited(model, lambda h: lean(model.body, h) @ torch.ones(3)), "step-fails")
        assert "without checkpoints too" in finding.message and finding.file == __file__

    def test_a_runaway_replay_is_stopped(self):
        model, runs = net(), itertools.count()

        class Tracks:
            embed = None

        def frame(h, tracks):
            assert next(runs) < 100, "the audit let it run"
            return model.body(h + tracks.embed)

        def middle(h):
            tracks = Tracks()
            tracks.embed = torch.zeros(16, 8)
            tracks.embed = reentrant(frame, h, tracks)
            return tracks.embed

        message = only(audited(model, middle), "step-fails").message
        assert "never end" in message and "tracks.embed" in message


def hand_written(replay=None):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(function, x):
            return function(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.function, ctx.x = inputs

        @staticmethod
        def backward(ctx, gradient):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                (replay or ctx.function)(x).backward(gradient)
            return None, x.grad

    return Again.apply


class TestHandWritten:
    def test_faithful(self):
        model = net()
        assert audited(model, partial(hand_written(), model.body)).ok

    def test_dropout_without_modules(self):
        segment = lambda h: nn.functional.dropout(h.sin()).cos()  # noqa: E731
        assert "random" in only(audited(net(), partial(hand_written(), segment)), "wrong-gradient").message

    def test_autocast_forgotten(self):
        model = net()
        segment = torch.autocast("cpu", torch.bfloat16)(partial(hand_written(), model.body))
        assert "bfloat16" in only(audited(model, lambda h: segment(h).float()), "wrong-gradient").message

    def test_batchnorm(self):
        model = net(nn.BatchNorm1d(8))
        only(audited(model, partial(hand_written(), model.body)), "buffer-drift")

    def test_an_input_that_needs_no_gradient(self):
        model = net()
        model.stem.requires_grad_(False)
        only(audited(model, partial(hand_written(), model.body)), "missing-gradient")

    def test_a_surrogate_gradient_is_no_replay(self):
        model, spike = net(), partial(hand_written(torch.sigmoid), torch.sign)
        assert audited(model, lambda h: spike(lean(model.body, h))).ok


class TestUnchecked:
    def check(self, report, words):
        assert not report.ok and not report.findings and words in report.unchecked[0], report
        assert "no fault" not in str(report) + report._repr_html_()

    def test_no_checkpoint_in_eval_mode(self):
        model = net().eval()
        self.check(audited(model, lambda h: lean(model.body, h) if model.training else h), "eval mode")

    def test_a_new_batch_each_time(self):
        model, scales = net(), itertools.count(1)
        self.check(audited(model, lambda h: lean(model.body, h * next(scales))), "not repeatable")

    def test_a_plain_run_that_does_not_fit(self):
        model = net()

        def middle(h):
            output = lean(model.body, h)
            if output.grad_fn._raw_saved_mat1.unpack_hook is None:  # activations are being kept
                torch.empty(2**60, dtype=torch.uint8)
            return output

        self.check(audited(model, middle), "did not fit")

    def test_nan(self):
        model = net()
        self.check(audited(model, lambda h: lean(model.body, h) * float("nan")), "NaN")


@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
def test_everything_is_left_as_it_was(ending):
    model, outsider, x = net(nn.BatchNorm1d(8), nn.Dropout()), nn.BatchNorm1d(8), torch.randn(4, 8)
    model.head.eval()
    model.calls, model.log = 0, []
    model.stem.weight.grad = gradient = torch.ones(8, 8)
    earlier = model.head(x.requires_grad_()).square().sum()

    def segment(h):
        if ending and model.calls:
            raise ending
        model.calls += 1
        return model.body(h)

    def step():
        model.train().log.append(random.random() + np.random.rand())
        model.stem.bias.requires_grad_(False).add_(1)
        return model.head(outsider(lean(segment, model.stem(x)))).sum()

    def torch_itself():
        owners = torch.utils.checkpoint, CheckpointFunction
        hooks = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
        randomness = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:][1]
        modes = torch.overrides._get_current_function_mode_stack(), torch.is_grad_enabled()
        return [dict(vars(owner)) for owner in owners], [dict(h) for h in hooks], randomness, modes

    audit(block(), lambda: torch.ones(()))  # the first call imports what it needs
    weights, before = copy.deepcopy([model.state_dict(), outsider.state_dict()]), torch_itself()
    if ending is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            audit(model, step)
    else:
        assert audit(model, step).findings
    assert torch_itself() == before
    torch.testing.assert_close([model.state_dict(), outsider.state_dict()], weights, rtol=0, atol=0)
    assert model.stem.weight.grad is gradient and gradient.eq(1).all() and model.stem.bias.requires_grad
    assert model.head.weight.grad is outsider.weight.grad is x.grad is None
    assert (model.calls, model.log, model.head.training, model.body.training) == (0, [], False, True)
    earlier.backward()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda model: lambda: model(torch.ones(8)).sum().item(), "returned float"),
        (lambda model: lambda: model(torch.ones(8)), "shape"),
        (lambda model: model(torch.ones(8)).sum(), "must be a function"),
        (lambda model: lambda: [loss := model(torch.ones(8)).sum(), loss.backward()][0], "backward itself"),
    ],
)
def test_a_step_that_breaks_the_contract(step, words):
    with pytest.raises((TypeError, ValueError), match=words):
        audit(model := block(), step(model))


def test_names_stay_text_in_html():
    model = nn.ModuleDict({"<img src=x>": nn.Linear(8, 8)})
    html = audit(model, lambda: reentrant(model["<img src=x>"], torch.ones(8)).sum())._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<img" not in html


@pytest.mark.parametrize("broken", [True, False])
def test_a_step_that_runs_backward_and_returns_a_detached_loss(broken):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), torch.randn(4, 8)

    def training_step():
        (loss := model[1](checkpoint(model[0], x, use_reentrant=broken)).sum()).backward()
        return loss.detach()

    report = audit(model, training_step)
    assert [finding.code for finding in report.findings] == (["missing-gradient"] if broken else [])
    assert not report.unchecked
