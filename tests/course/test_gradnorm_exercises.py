"""Right and wrong answers to lesson 03's exercises."""

import pytest
import torch
from marks import judge, table
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import kit

pytestmark = pytest.mark.slow


def norms_of(losses, W, **options):
    return torch.stack([grad(loss, W, **{"retain_graph": True} | options)[0].norm() for loss in losses])


def batched_norms(losses, W):
    rows = torch.eye(len(losses), device=W.device)
    return (
        grad(torch.stack(losses), W, rows, retain_graph=True, is_grads_batched=True)[0].flatten(1).norm(dim=1)
    )


def logged(norms_by=norms_of, total=lambda w, v: (w @ v).backward(), result=lambda v, n: (v.detach(), n)):
    def step(losses, weights, W):
        norms, values = norms_by(losses, W), torch.stack(losses)
        total(weights, values)
        return result(values, norms)

    return step


def clearing(losses, W):
    W.grad = None
    return norms_of(losses, W)


def total_first(retain):
    def step(losses, weights, W):
        (weights @ torch.stack(losses)).backward(retain_graph=retain)
        return torch.stack(losses).detach(), norms_of(losses, W)

    return step


def subtracted(fault=None):
    def step(losses, weights, W):
        known = [grad(loss, W, retain_graph=True)[0] for loss in losses[:-1]]
        if fault == "clears":
            W.grad = None
        before = 0 if W.grad is None or fault == "forgets" else W.grad if fault == "alias" else W.grad.clone()
        (weights @ torch.stack(losses)).backward()
        factors = torch.ones_like(weights) if fault == "posted" else weights
        last = W.grad - before - sum(w * g for w, g in zip(factors, known, strict=False))
        known.append(last if fault in ("posted", "undivided") else last / weights[-1])
        return torch.stack([g.norm() for g in known]) * (weights if fault == "G" else 1)

    return step


def first_by_subtraction(losses, weights, W):
    rest = [grad(loss, W, retain_graph=True)[0] for loss in losses[1:]]
    earlier, W.grad = W.grad, None
    sum(w * loss for w, loss in zip(weights, losses, strict=True)).backward()
    first = (W.grad - sum(w * g for w, g in zip(weights[1:], rest, strict=True))) / weights[0]
    W.grad = W.grad if earlier is None else W.grad + earlier
    return [g.norm().item() for g in (first, *rest)]


def total_from_a_hook(losses, weights, W):
    known, total = torch.stack([grad(loss, W, retain_graph=True)[0] for loss in losses[:-1]]), []
    with W.register_hook(lambda g: total.append(g.clone())):
        torch.stack(losses).backward(weights)
    last = (total[0] - torch.einsum("t,tij->ij", weights[:-1], known)) / weights[-1]
    return torch.cat([known, last[None]]).flatten(1).norm(dim=1)


def backward_for_each(losses, weights, W):
    norms = []
    for weight, loss in zip(weights, losses, strict=True):
        before = 0 if W.grad is None else W.grad.clone()
        (weight * loss).backward(retain_graph=True)
        norms.append((W.grad - before).norm() / weight)
    return norms


def segments(count, reentrant=False):
    return lambda model, x: model.shared(
        checkpoint_sequential(model.trunk, count, x, use_reentrant=reentrant)
    )


def by_hand(size):
    def forward(model, x):
        for start in range(0, len(model.trunk), size):
            x = checkpoint(model.trunk[start : start + size], x, use_reentrant=False)
        return model.shared(x)

    return forward


def shared_inside(model, x):
    hidden = checkpoint(model.trunk[:8], x, use_reentrant=False)
    return checkpoint(lambda v: model.shared(model.trunk[8:](v)), hidden, use_reentrant=False)


def lean(forward, step=None):
    step = step or logged()

    def answer(model, x, targets, weights):
        return step(model.head_losses(forward(model, x), targets), weights, model.shared.weight)[1]

    return answer


def forward_twice(model, x, targets, weights):
    norms = norms_of(model.head_losses(segments(4)(model, x), targets), model.shared.weight)
    (weights @ torch.stack(model.head_losses(segments(4)(model, x), targets))).backward()
    return norms


CASES = table(
    kit.check_logged_step,
    {
        "norms first": logged(),
        "as floats": logged(result=lambda v, n: (v.tolist(), n.tolist())),
        "by subtraction": lambda losses, w, W: ([v.item() for v in losses], subtracted()(losses, w, W)),
    },
    {
        "retained": (
            logged(total=lambda w, v: (w @ v).backward(retain_graph=True)),
            "Leave `retain",
            "retained",
        ),
        "total first": (total_first(True), "Make the `grad` calls first", "retained"),
        "total first, freed": (total_first(False), "a second time", "freed"),
        "batched": (logged(batched_norms), "4 times as large", "batched"),
        "attached": (logged(result=lambda v, n: (v, n)), "Detach them"),
        "clears W.grad": (logged(clearing), "throws away what `.grad` held before, for `shared.weight`"),
        "no backward": (logged(total=lambda w, v: None), "No gradient is left", "no backward"),
        "unweighted": (logged(total=lambda w, v: v.sum().backward()), "without the weights"),
        "squared": (logged(result=lambda v, n: (v.detach(), n**2)), "squares"),
        "swapped": (logged(result=lambda v, n: (n, v.detach())), "It holds the norms"),
        "one result": (logged(result=lambda v, n: n), "Return a pair"),
    },
)
CASES += table(
    kit.check_subtracted_norms,
    {"the last": subtracted(), "the first": first_by_subtraction, "from a hook": total_from_a_hook},
    {
        "as posted": (subtracted("posted"), "without their weights, and do not divide"),
        "undivided": (subtracted("undivided"), "divide by the last weight"),
        "forgets": (subtracted("forgets"), "includes what was there before"),
        "alias": (subtracted("alias"), "`.clone()`"),
        "clears": (subtracted("clears"), "throws away"),
        "weighted": (subtracted("G"), "include the task weights"),
        "no subtraction": (lambda *given: logged()(*given)[1], "takes 4 gradients with `grad`"),
        "no subtraction, batched": (lambda *given: logged(batched_norms)(*given)[1], "takes 4 gradients"),
        "a backward for each": (backward_for_each, "makes 4 `backward` calls"),
    },
)
CASES += table(
    kit.check_lean_norms,
    {
        "four segments": lean(segments(4)),
        "by hand": lean(by_hand(3)),
        "by subtraction": lean(segments(3), lambda *given: (None, subtracted()(*given))),
    },
    {
        "no checkpoint": (lean(segments(1)), "The target is 70%", "no checkpoint"),
        "five segments": (lean(segments(5)), "leaves its last segment plain", "left out"),
        "one segment": (lean(by_hand(12)), "`trunk.0`", "long segment"),
        "every layer": (lean(by_hand(1)), "you have 12 checkpoints", "many segments"),
        "total first": (lean(segments(4), total_first(True)), "Make the `grad` calls first", "retained"),
        "shared inside": (lean(shared_inside), "5 replays. The shared layer is inside"),
        "forward twice": (forward_twice, "2 forward passes and 1 replay"),
        "reentrant": (lean(segments(4, True)), "No gradient is left for `trunk.0`", "unlinked"),
        "no result": (lean(segments(4), logged(result=lambda v, n: (v, None))), "one number for each task"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
