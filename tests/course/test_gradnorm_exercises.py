"""Plausible answers to lesson 03's exercises, each with the advice that it should get."""

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import kit


def norms_of(losses, W):
    return torch.stack([grad(loss, W, retain_graph=True)[0].norm() for loss in losses])


def logged(fault):
    def step(losses, weights, W):
        norms, values = norms_of(losses, W), torch.stack(losses)
        if fault != "no backward":
            total = values.sum() if fault == "unweighted" else weights @ values
            total.backward(retain_graph=fault == "retained")
        if fault == "floats":
            return [loss.item() for loss in losses], norms.tolist()
        if fault == "one result":
            return norms
        return losses if fault == "attached" else values.detach(), norms * (weights if fault == "G" else 1)

    return step


def subtracted(fault):
    def step(losses, weights, W):
        known = [
            grad(loss, W, retain_graph=True)[0] for loss in losses[: None if fault == "no trick" else -1]
        ]
        if fault == "clears":
            W.grad = None
        before = 0 if W.grad is None or fault == "forgets" else W.grad if fault == "alias" else W.grad.clone()
        (weights @ torch.stack(losses)).backward()
        if fault == "posted":
            known.append(W.grad - before - sum(known))
        elif fault != "no trick":
            known.append(
                (W.grad - before - sum(w * g for w, g in zip(weights, known, strict=False))) / weights[-1]
            )
        return torch.stack([g.norm() for g in known])

    return step


def lean(fault):
    def step(model, x, targets, weights):
        if fault == "one segment":
            output = model.shared(checkpoint(model.trunk, x, use_reentrant=False))
        elif fault == "shared inside":
            hidden = checkpoint(model.trunk[:8], x, use_reentrant=False)
            output = checkpoint(lambda v: model.shared(model.trunk[8:](v)), hidden, use_reentrant=False)
        else:
            segments = {"none": 1, "three": 3}.get(fault, 4)
            output = model.shared(
                checkpoint_sequential(model.trunk, segments, x, use_reentrant=fault == "reentrant")
            )
        losses = model.head_losses(output, targets)
        norms = norms_of(losses, model.shared.weight)
        (weights @ torch.stack(losses)).backward()
        return None if fault == "no result" else norms

    return step


ANSWERS = [
    (kit.check_logged_step, logged, None, "Correct"),
    (kit.check_logged_step, logged, "floats", "Correct"),
    (kit.check_logged_step, logged, "retained", "must free the graph"),
    (kit.check_logged_step, logged, "attached", "Detach them"),
    (kit.check_logged_step, logged, "no backward", "No gradient reaches"),
    (kit.check_logged_step, logged, "unweighted", "gradients are off"),
    (kit.check_logged_step, logged, "G", "include the task weights"),
    (kit.check_logged_step, logged, "one result", "Return a pair"),
    (kit.check_subtracted_norms, subtracted, None, "Correct"),
    (kit.check_subtracted_norms, subtracted, "posted", "divide by the last weight"),
    (kit.check_subtracted_norms, subtracted, "forgets", "what was there before"),
    (kit.check_subtracted_norms, subtracted, "alias", ".clone()"),
    (kit.check_subtracted_norms, subtracted, "clears", "what `.grad` held before"),
    (kit.check_subtracted_norms, subtracted, "no trick", "5 times"),
    (kit.check_lean_norms, lean, None, "Correct"),
    (kit.check_lean_norms, lean, "three", "Correct"),
    (kit.check_lean_norms, lean, "none", "a few checkpointed segments"),
    (kit.check_lean_norms, lean, "one segment", "a few checkpointed segments"),
    (kit.check_lean_norms, lean, "shared inside", "ran 6 times"),
    (kit.check_lean_norms, lean, "reentrant", "use_reentrant=False"),
    (kit.check_lean_norms, lean, "no result", "one number for each task"),
]


@pytest.mark.parametrize(("check", "answer", "fault", "words"), ANSWERS)
def test_each_answer_gets_the_right_mark(check, answer, fault, words):
    mark = check(answer(fault))
    assert words in repr(mark) and mark.passed == (words == "Correct")
