import gc
import io
import json
import re
import weakref
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import GradNorm, track_memory
from helpers.models.multitask import MultiTaskNet
from helpers.scenarios.gradients import gradient_error, gradients, same_gradients


def small(tasks=3, **options):
    return MultiTaskNet(tasks, depth=2, width=8, **options)


def batch(model, size=16):
    like = next(model.parameters())
    x = torch.randn(size, like.shape[1]).to(like)
    return x, [(1 + i) * torch.randn(size, 1).to(like) for i in range(len(model.heads))]


class Paper:
    """The paper's algorithm word for word: autograd differentiates the balancing loss, and Adam steps."""

    def __init__(self, shared, tasks, alpha, lr):
        self.shared, self.alpha, self.initial = list(shared), alpha, None
        self.w = torch.ones(tasks, dtype=torch.float64, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.w], lr=lr)

    def backward(self, losses):
        values = torch.stack(losses).detach()
        self.initial = values if self.initial is None else self.initial
        pulls = []
        for w, loss in zip(self.w, losses, strict=True):
            parts = torch.autograd.grad(w * loss, self.shared, create_graph=True)
            pulls.append(torch.cat([part.flatten() for part in parts]).norm())
        pulls, ratios = torch.stack(pulls), values / self.initial
        target = (pulls.mean() * (ratios / ratios.mean()) ** self.alpha).detach()
        (self.w.grad,) = torch.autograd.grad((pulls - target).abs().sum(), self.w, retain_graph=True)
        (self.w.detach() * torch.stack(losses)).sum().backward()
        self.optimizer.step()
        with torch.no_grad():
            self.w *= len(self.w) / self.w.sum()


@pytest.mark.parametrize(("tasks", "alpha"), [(1, 1.5), (2, 0), (2, 0.12), (3, 1.5), (7, 3), (32, 1.5)])
def test_it_follows_the_papers_equations_through_training(tasks, alpha):
    ours = small(tasks).double()
    theirs = deepcopy(ours)
    balancer = GradNorm(ours.shared.parameters(), tasks=tasks, alpha=alpha, lr=0.02)
    paper = Paper(theirs.shared.parameters(), tasks, alpha, 0.02)
    for _ in range(12):
        data = batch(ours)
        for model, method in (ours, balancer), (theirs, paper):
            model.zero_grad()
            method.backward(model.losses(*data))
            torch.optim.SGD(model.parameters(), lr=1e-3 / tasks).step()
        assert gradient_error(gradients(ours), gradients(theirs)) < 1e-9
        torch.testing.assert_close(balancer.weights, paper.w.detach())
    assert balancer.updates == 12 and (tasks == 1 or balancer.weights.std() > 0.05)


def test_it_adds_to_grad_and_returns_the_weighted_sum(device):
    model = small().to(device)
    balancer, data = GradNorm(model.shared, 3), batch(model)
    balancer.backward(torch.stack(model.losses(*data)))
    plain, weights = deepcopy(model), balancer.weights
    sum(plain.losses(*data)).backward()
    expected = (weights * torch.stack(plain.losses(*data))).sum()
    expected.backward()
    total = balancer.backward(model.losses(*data))
    assert same_gradients(gradients(model), gradients(plain)) and not total.requires_grad
    torch.testing.assert_close(total, expected.detach())
    balancer.weights.zero_()
    assert balancer.weights.sum().item() == pytest.approx(3)


@pytest.mark.parametrize("lr", [0.025, 1, 100])
def test_weights_stay_positive_however_unequal_the_tasks(lr):
    model = small()
    balancer = GradNorm(model.shared.weight, 3, lr=lr)
    for _ in range(80):
        losses = model.losses(*batch(model))
        balancer.backward([size * loss for size, loss in zip((1e-6, 1, 1e6), losses, strict=True)])
        assert balancer.weights.min() > 0 and balancer.weights.sum().item() == pytest.approx(3)


@pytest.mark.parametrize("where", ["trunk", "shared layer too", "reentrant trunk"])
def test_checkpoints_change_nothing(where):
    plain = small()
    model, (x, targets) = deepcopy(plain), batch(plain)
    ours, theirs = GradNorm(model.shared, 3), GradNorm(plain.shared, 3)
    for _ in range(3):
        if where == "shared layer too":
            output = checkpoint(lambda v: model.shared(model.trunk(v)), x, use_reentrant=False)
        else:
            output = model.shared(checkpoint(model.trunk, x.requires_grad_(), use_reentrant=where != "trunk"))
        ours.backward(model.head_losses(output, targets))
        theirs.backward(plain.losses(x, targets))
    assert same_gradients(gradients(model), gradients(plain)) and ours.state_dict() == theirs.state_dict()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler(device, dtype):
    model = small().to(device)
    plain, data = deepcopy(model), batch(model)
    balancer, exact = GradNorm(model.shared, 3), GradNorm(plain.shared, 3)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)
    exact.backward(plain.losses(*data))
    plain.zero_grad()
    with torch.autocast(device.type, dtype):
        ours, theirs = model.losses(*data), plain.losses(*data)
    balancer.backward(ours, scaler=scaler)
    scaler.scale(sum(theirs)).backward()
    assert same_gradients(gradients(model), gradients(plain))
    torch.testing.assert_close(balancer.norms, exact.norms, rtol=0.1, atol=0)


def test_an_overflow_leaves_the_weights_and_lets_the_scaler_recover(device):
    model = small().to(device)
    balancer, optimizer = GradNorm(model.shared, 3), torch.optim.SGD(model.parameters(), lr=0.01)
    scaler, moved = torch.amp.GradScaler(device.type, init_scale=2.0**22), []
    for _ in range(14):
        optimizer.zero_grad()
        before, scale = balancer.weights, scaler.get_scale()
        with torch.autocast(device.type, torch.float16):
            losses = model.losses(*batch(model))
        balancer.backward(losses, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, balancer.weights))
        assert moved[-1] or scaler.get_scale() < scale
    assert not moved[0] and moved[-1] and balancer.updates == sum(moved)
    assert balancer.weights.isfinite().all() and all(p.isfinite().all() for p in model.parameters())


def test_micro_batches_equal_one_batch():
    whole = small().double()
    parts = deepcopy(whole)
    one, many = GradNorm(whole.shared, 3), GradNorm(parts.shared, 3)
    for _ in range(4):
        x, targets = batch(whole)
        one.backward(whole.losses(x, targets))
        before = many.state_dict()
        for start, end in (0, 3), (3, 10), (10, 16):
            assert many.state_dict() == before
            losses = parts.losses(x[start:end], [target[start:end] for target in targets])
            many.backward([loss * (end - start) / 16 for loss in losses], update=end == 16)
        torch.testing.assert_close((many.weights, many.norms), (one.weights, one.norms))
        assert same_gradients(gradients(parts), gradients(whole))


@pytest.mark.parametrize("update", [True, False])
def test_nothing_of_the_graph_is_kept_even_without_the_garbage_collector(update):
    model = small()
    balancer, (x, targets) = GradNorm(model.shared, 3), batch(model)
    gc.disable()
    try:
        losses = model.losses(x, targets)
        balancer.backward(losses, update=update)
        with pytest.raises(RuntimeError, match="freed"):
            losses[0].backward()
        references = [weakref.ref(tensor) for tensor in (x, *losses)]
        del x, losses
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize(("tasks", "segments"), [(2, 1), (8, 1), (32, 1), (8, 4)])
def test_the_peak_is_that_of_a_plain_weighted_step(tasks, segments):
    model = MultiTaskNet(tasks, depth=11, width=256)
    x, targets = batch(model, 1024)

    def peak(backward):
        model.zero_grad()
        with track_memory(model) as trace:
            output = model.shared(checkpoint_sequential(model.trunk, segments, x, use_reentrant=False))
            losses = model.head_losses(output, targets)
            del output
            backward(losses)
        return trace.peak

    assert peak(GradNorm(model.shared, tasks).backward) <= 1.05 * peak(lambda losses: sum(losses).backward())


@pytest.mark.parametrize("earlier", [0.0, 1.0])
def test_existing_gradients_keep_their_tensors_and_add_little_to_the_peak(earlier):
    model = MultiTaskNet(2, depth=11, width=256)
    x, targets = batch(model, 1024)

    def peak(backward):
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, earlier)
        tensors = [parameter.grad for parameter in model.parameters()]
        with track_memory(model) as trace:
            backward(model.losses(x, targets))
        assert all(p.grad is grad for p, grad in zip(model.parameters(), tensors, strict=True))
        return trace.peak

    assert peak(GradNorm(model.shared, 2).backward) <= 1.05 * peak(lambda losses: sum(losses).backward())


def hidden(model, x, targets):
    return model.head_losses(checkpoint(model.shared, model.trunk(x), use_reentrant=True), targets)


def behind(model, x, targets):
    return model.head_losses(
        checkpoint(torch.tanh, model.shared(model.trunk(x)), use_reentrant=True), targets
    )


def last(change):
    def forward(model, x, targets):
        *others, final = model.losses(x, targets)
        return [*others, change(final, model)]

    return forward


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (last(lambda loss, _: loss * 0), "initial loss of task 2 is 0"),
        (last(lambda loss, _: loss * torch.nan), "initial loss of task 2 is nan"),
        (last(lambda loss, _: loss * torch.inf), "initial loss of task 2 is inf"),
        (last(lambda loss, _: -loss), "task 2 is negative"),
        (last(lambda loss, _: loss.item()), "without .item"),
        (last(lambda loss, _: loss.expand(4)), "to a scalar"),
        (last(lambda loss, _: loss.detach()), r"losses\[2\] does not reach the shared layer"),
        (last(lambda _, model: model.heads[2].weight.norm()), r"losses\[2\] does not reach the shared layer"),
        (last(lambda _, model: model.shared.weight.norm()), r"parameter of shape \[8\]"),
        (lambda model, *data: model.losses(*data)[:2], "3 tasks, but the number of losses is 2"),
        (lambda model, *data: sum(model.losses(*data)), "without summing"),
        (lambda model, *data: dict(enumerate(model.losses(*data))), "must be a list"),
        (hidden, "reentrant checkpoint hides.*use_reentrant=False"),
        (behind, "reentrant checkpoint hides.*use_reentrant=False"),
    ],
)
def test_bad_losses_are_refused_before_anything_changes(forward, words):
    model = small()
    balancer, data = GradNorm(model.shared, 3), batch(model)
    before = balancer.state_dict()
    with pytest.raises((ValueError, TypeError), match=words):
        balancer.backward(forward(model, *data))
    assert balancer.state_dict() == before and all(p.grad is None for p in model.parameters())
    balancer.backward(model.losses(*data))
    assert balancer.updates == 1


@pytest.mark.parametrize(("factors", "updates"), [((1, 1, torch.nan), 1), ((0, 0, 0), 1), ((1, 1, 0), 2)])
def test_a_later_odd_loss_does_not_spoil_the_weights(factors, updates):
    model = small()
    balancer = GradNorm(model.shared, 3)
    balancer.backward(model.losses(*batch(model)))
    balancer.backward([f * loss for f, loss in zip(factors, model.losses(*batch(model)), strict=True)])
    assert balancer.updates == updates and balancer.weights.sum().item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shared": iter([])}, "used-up generator"),
        ({"shared": "shared"}, "not a tensor"),
        ({"tasks": 0}, "number of tasks"),
        ({"tasks": 2.5}, "number of tasks"),
        ({"alpha": -1}, "alpha"),
        ({"lr": float("nan")}, "lr"),
    ],
)
def test_bad_arguments(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        GradNorm(**{"shared": small().shared, "tasks": 3} | change)


def test_frozen_parameters_are_left_out():
    model = small()
    balancer, weight_only, data = GradNorm(model.shared, 3), GradNorm(model.shared.weight, 3), batch(model)
    model.shared.bias.requires_grad_(False)
    for each in balancer, weight_only:
        each.backward(model.losses(*data))
    assert torch.equal(balancer.norms, weight_only.norms)
    model.shared.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        balancer.backward(model.losses(*data))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_resumed_run_is_identical(steps_before):
    model = small()
    first, second = GradNorm(model.shared, 3), GradNorm(model.shared, 3)
    for _ in range(steps_before):
        first.backward(model.losses(*batch(model)))
    second.backward(model.losses(*batch(model)), update=False)
    second.load_state_dict(through_a_file(first.state_dict()))
    for _ in range(3):
        data = batch(model)
        first.backward(model.losses(*data))
        second.backward(model.losses(*data))
    assert first.state_dict() == second.state_dict() == json.loads(json.dumps(first.state_dict()))


VERSION_1 = {
    "version": 1,
    "weights": [1.025, 0.975],
    "initial_losses": [1.0, 4.0],
    "average": [-0.2, 0.8],
    "average_square": [0.004, 0.064],
    "updates": 1,
}


def test_a_version_1_state_loads_and_carries_on():
    shared = torch.ones(1, requires_grad=True)
    balancer = GradNorm(shared, 2)
    balancer.load_state_dict(through_a_file(VERSION_1))
    assert balancer.state_dict() == VERSION_1
    balancer.backward([shared**2, 4 * shared**2])
    assert shared.grad.item() == pytest.approx(1.025 * 2 + 0.975 * 8)
    assert balancer.weights.tolist() == pytest.approx([1.05, 0.95])


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (VERSION_1 | {"version": 2}, "version 2"),
        (VERSION_1 | {"weights": [1.0] * 3}, "for 3 tasks"),
        (VERSION_1 | {"weights": [2.5, -0.5]}, "damaged"),
        (VERSION_1 | {"initial_losses": [1.0, 0.0]}, "damaged"),
        (VERSION_1 | {"average": [0.0, float("nan")]}, "damaged"),
        *(({k: v for k, v in VERSION_1.items() if k != key}, "missing|not a GradNorm") for key in VERSION_1),
    ],
)
def test_a_bad_state_is_refused_whole(state, words):
    balancer = GradNorm(small().shared, 2)
    before = balancer.state_dict()
    with pytest.raises(ValueError, match=words):
        balancer.load_state_dict(state)
    assert balancer.state_dict() == before


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "gradnorm.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert (
        names["balancer"].weights[0] > 1 and names["resumed"].state_dict() == names["balancer"].state_dict()
    )
    assert all(f"`{key}`" in page for key in VERSION_1)
