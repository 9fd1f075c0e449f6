"""Lesson 03's claims, in plain PyTorch. Peaks are compared on the CPU, whose scratch space is small."""

import pytest
import torch
from torch.autograd import grad
from torch.func import functional_call
from torch.nn.functional import linear, mse_loss
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchviz import make_dot

from helpers import draw_graph, track_memory
from helpers.models.multitask import MultiTaskNet
from helpers.scenarios import gradnorm
from helpers.scenarios.gradients import gradients, same_gradients


class Case:
    def __init__(self, weights=(0.5, 1.7, 0.8)):
        self.model, self.w = MultiTaskNet(len(weights)), torch.tensor(weights)
        self.W, self.x = self.model.shared.weight, torch.randn(2048, 64)
        self.y = list(torch.randn(len(weights), 2048, 1))
        self.true = [grad(self.losses()[task], self.W)[0] for task in range(len(weights))]
        self.plain_peak = self.peak(lambda: self.total(self.losses()).backward())
        self.right = gradients(self.model)
        self.model.zero_grad()

    def losses(self):
        return self.model.losses(self.x, self.y)

    def total(self, losses):
        return self.w @ torch.stack(losses)

    def each(self, losses):
        return [grad(loss, self.W, retain_graph=True)[0] for loss in losses]

    def own_loss(self, task, hidden, W):
        return mse_loss(
            self.model.heads[task](linear(hidden, W, self.model.shared.bias).relu()), self.y[task]
        )

    def peak(self, work):
        self.model.zero_grad()
        with track_memory(self.model) as trace:
            work()
        return trace.peak

    def loop(self, steps, retain, keep):
        """The peak, over a plain step's. `keep(step, total)` is what goes into the log."""

        def work():
            log = []
            for step in range(steps):
                self.model.zero_grad()
                total = self.total(self.losses())
                total.backward(retain_graph=retain)
                log.append(keep(step, total))

        return self.peak(work) / self.plain_peak


@pytest.fixture
def case():
    return Case()


def total_first(c):
    losses = c.losses()
    c.total(losses).backward(retain_graph=True)
    return c.each(losses)


def norms_first(c, trunk=None):
    losses = c.model.head_losses(c.model.shared((trunk or c.model.trunk)(c.x)), c.y)
    found = c.each(losses)
    c.total(losses).backward()
    return found


def checkpointed(c):
    return norms_first(c, lambda x: checkpoint_sequential(c.model.trunk, 4, x, use_reentrant=False))


def subtraction(c):
    losses = c.losses()
    found = c.each(losses[:-1])
    c.total(losses).backward()
    return [*found, (c.W.grad - sum(w * g for w, g in zip(c.w, found, strict=False))) / c.w[-1]]


def one_hot(c):
    losses, found = torch.stack(c.losses()), []
    for row in torch.eye(3):
        losses.backward(row, retain_graph=True)
        found.append(c.W.grad)
        c.model.zero_grad()
    losses.backward(c.w)
    return found


def batched(c):
    losses = torch.stack(c.losses())
    (found,) = grad(losses, c.W, torch.eye(3), retain_graph=True, is_grads_batched=True)
    losses.backward(c.w)
    return list(found)


def batched_for_all(c):
    parameters = dict(c.model.named_parameters())
    found = grad(torch.stack(c.losses()), list(parameters.values()), torch.eye(3), is_grads_batched=True)
    for parameter, rows in zip(parameters.values(), found, strict=True):
        parameter.grad = torch.tensordot(c.w, rows, 1)
    return list(found[list(parameters).index("shared.weight")])


def copies(c):
    hidden, clones = c.model.trunk(c.x), [c.W.clone() for _ in c.w]
    for clone in clones:
        clone.retain_grad()
    c.total([c.own_loss(task, hidden, clone) for task, clone in enumerate(clones)]).backward()
    return [clone.grad / w for clone, w in zip(clones, c.w, strict=True)]


def cut_before(c):
    hidden, found = c.model.trunk(c.x), []
    cut = hidden.detach().requires_grad_()
    for task, w in enumerate(c.w):
        clone = c.W.clone()
        clone.retain_grad()
        (w * c.own_loss(task, cut, clone)).backward()
        found.append(clone.grad / w)
    hidden.backward(cut.grad)
    return found


def new_forwards(c):
    found = [grad(c.losses()[task], c.W)[0] for task in range(3)]
    c.total(c.losses()).backward()
    return found


@pytest.mark.parametrize(
    ("method", "passes", "least", "most"),
    [
        (total_first, 1, 1.01, 1.2),
        (norms_first, 1, 1, 1.02),
        (subtraction, 1, 1, 1.02),
        (one_hot, 4, 1.01, 1.2),
        (batched, 1, 1.3, 1.7),
        (batched_for_all, 1, 1.3, 1.7),
        (copies, 1, 1.05, 1.25),
        (cut_before, 1, 1, 1.2),
        (new_forwards, 1, 1, 1.02),
        (checkpointed, 1, 0.4, 0.7),
    ],
)
def test_every_method_gives_the_same_gradients_at_its_own_price(case, method, passes, least, most):
    found, visits = [], []
    case.model.trunk[0][0].bias.register_hook(lambda _: visits.append(1))
    peak = case.peak(lambda: found.extend(method(case)))
    torch.testing.assert_close(found, case.true, rtol=1e-3, atol=1e-5)
    assert same_gradients(gradients(case.model), case.right) and len(visits) == passes
    assert least <= peak / case.plain_peak <= most


def test_retaining_nearly_doubles_a_loops_peak_and_does_not_grow(case):
    one, three, six = (case.loop(steps, True, lambda _, total: total.item()) for steps in (1, 3, 6))
    assert one < 1.2 and 1.8 < three < 2.1 and six == pytest.approx(three, rel=0.01)


def test_an_undetached_log_leaks_a_graph_a_step_only_if_retained(case):
    three, six = (case.loop(steps, True, lambda _, total: total) for steps in (3, 6))
    assert 0.8 < (six - three) / 3 < 1 and case.loop(6, False, lambda _, total: total) < 1.01


def test_undetached_initial_losses_cost_one_graph_and_fail_if_differentiated(case):
    four, seven = (case.loop(n, True, lambda step, total: None if step else total) for n in (4, 7))
    assert 2.6 < four < 3 and seven == pytest.approx(four, rel=0.01)
    initial = torch.stack(case.losses())
    initial.sum().backward(retain_graph=True)
    torch.optim.SGD(case.model.parameters(), lr=1e-3).step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        (torch.stack(case.losses()) / initial).sum().backward()


def test_one_graph_cannot_be_walked_twice_without_retaining(case):
    losses = case.losses()
    with pytest.raises(RuntimeError, match="a second time"):
        [grad(loss, case.W) for loss in losses]


@pytest.mark.parametrize("weights", [(1.0, 1.0), (0.5, 1.5), (1.5, 0.5)])
def test_the_posted_subtraction_is_right_only_at_weights_of_one(weights):
    case = Case(weights)
    losses = case.losses()
    (first,) = case.each(losses[:1])
    case.total(losses).backward()
    posted = torch.stack([first.norm(), (case.W.grad - first).norm()])
    true = case.w * torch.stack([g.norm() for g in case.true])
    assert torch.isclose(posted, true, rtol=1e-3).tolist() == [weights == (1, 1)] * 2
    with pytest.raises(RuntimeError, match="does not require grad"):
        (posted - posted.mean().detach()).abs().sum().backward()


@pytest.mark.parametrize(
    ("kind", "options", "changed"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, False),
        (torch.optim.Adam, {}, False),
        (torch.optim.AdamW, {}, False),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}, True),
    ],
)
def test_an_optimizer_step_spoils_the_graph_and_sometimes_grad(case, kind, options, changed):
    losses = case.losses()
    case.total(losses).backward(retain_graph=True)
    before = case.W.grad.clone()
    kind(case.model.parameters(), lr=1e-3, **options).step()
    assert torch.equal(before, case.W.grad) != changed
    with pytest.raises(RuntimeError, match="inplace operation"):
        case.each(losses)


def test_a_copy_has_a_gradient_only_if_it_was_used(case):
    with pytest.raises(RuntimeError, match="not have been used"):
        grad(case.losses()[0], case.W.clone())
    copy = case.W.clone()
    outputs = functional_call(case.model, {"shared.weight": copy}, case.x)
    torch.testing.assert_close(grad(mse_loss(outputs[0], case.y[0]), copy)[0], case.true[0])


def test_learnable_weights_receive_the_losses_as_their_gradient(case):
    case.w.requires_grad_()
    losses = case.losses()
    case.total(losses).backward()
    torch.testing.assert_close(case.w.grad, torch.stack(losses).detach())


def test_grad_and_reentrant_checkpoints(case):
    model, x = case.model, case.x.requires_grad_()
    with pytest.raises(RuntimeError, match="incompatible with"):
        grad(checkpoint(model.heads[0], model.shared(model.trunk(x)), use_reentrant=True).sum(), case.W)
    with pytest.raises(RuntimeError, match="not have been used"):
        grad(checkpoint(model.shared, model.trunk(x), use_reentrant=True).sum(), case.W)
    found = norms_first(case, lambda v: checkpoint(model.trunk, v, use_reentrant=True))
    torch.testing.assert_close(found, case.true)


def test_torchviz_shows_a_parameter_as_one_box():
    weights = torch.nn.Parameter(torch.ones(2))
    assert len(make_dot(weights).body) == 1
    assert "<svg" in draw_graph(weights, names={"weights": weights}).svg


def test_only_a_running_sums_picture_grows(case):
    running, log, latest, summed = 0, [], [], []
    for _ in range(3):
        log.append(case.total(case.losses()))
        running = running + log[-1]
        latest.append(len(make_dot(log[-1]).body))
        summed.append(make_dot(running).source.count("AddmmBackward"))
    assert len(set(latest)) == 1 and summed == [16, 32, 48]


@pytest.mark.parametrize("method", gradnorm.METHODS)
def test_the_panels_methods_against_separate_forward_passes(method, device):
    given = gradnorm.problem(3, device)
    outcome = gradnorm.run(gradnorm.Settings(method, retain=True), given)
    model = given.model
    true = [
        grad(model.losses(given.x, given.targets)[task], model.shared.weight)[0].norm() for task in range(3)
    ]
    right = torch.allclose(outcome.weighted_norms, given.weights * torch.stack(true), rtol=1e-3)
    assert right == (method != "posted subtraction") and same_gradients(outcome.gradients, given.gradients)
