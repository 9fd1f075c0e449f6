"""Plausible wrong answers fail, each with advice that fits. The solutions run in test_notebooks.py."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from helpers import kit


def staged(reentrant=False, freeze=None):
    def forward(model, x):
        maps = []
        if freeze == "flag":
            model.backbone.stage2.requires_grad_(False)
        for name, stage in model.backbone.named_children():
            how = freeze if name == "stage2" else None
            with torch.set_grad_enabled(how != "no_grad"):
                x = stage(x) if reentrant is None else checkpoint(stage, x, use_reentrant=reentrant)
            x = x.detach() if how == "detach" else x
            maps.append(x.detach() if how == "detach for the neck" else x)
        return model.head(model.neck(*maps))

    return forward


def whole_backbone(model, x):
    return model.head(model.neck(*checkpoint(model.backbone, x, use_reentrant=False)))


def whole_body(reentrant):
    return lambda model, ids: model.head(checkpoint(model.body, ids, use_reentrant=reentrant).mean(1))


def lambda_in_a_loop(model, ids):
    words = model.body.embedding(ids)
    for layer in model.body.layers:
        words = checkpoint(lambda w: layer(w), words, use_reentrant=False)  # noqa: B023
    return model.head(words.mean(1))


@pytest.mark.parametrize(
    ("check", "answer", "advice"),
    [
        (kit.check_lean_forward, staged(True), "No gradient reaches `backbone.stage1`"),
        (kit.check_lean_forward, staged(None), "The gradients are right, but"),
        (kit.check_lean_forward, whole_backbone, "segments must be small"),
        (kit.check_lean_forward, staged(freeze="detach for the neck"), "The gradients are off"),
        (kit.check_lean_forward, torch.no_grad()(staged()), "No gradient reaches"),
        (kit.check_lean_forward, lambda model, x: None, "returned `NoneType`"),
        (kit.check_lean_forward, lambda model, x: model.neck(*model.backbone(x)), "has shape"),
        (kit.check_lean_forward, lambda model, x: model(x).softmax(1), "differ from the plain"),
        (kit.check_lean_forward, lambda model, x: model.stage1(x), "`AttributeError` (test_checkpoint"),
        (kit.check_frozen_forward, staged(), "not frozen"),
        (kit.check_frozen_forward, staged(freeze="detach for the neck"), "not frozen"),
        (kit.check_frozen_forward, staged(freeze="no_grad"), "comes back through `stage2`"),
        (kit.check_frozen_forward, staged(freeze="detach"), "comes back through `stage2`"),
        (kit.check_frozen_forward, staged(None, "flag"), "Checkpoint each stage"),
        (kit.check_frozen_forward, staged(True, "flag"), "No gradient reaches"),
        (kit.check_encoder_forward, lambda_in_a_loop, "replays the loop's last layer"),
        (kit.check_encoder_forward, whole_body(True), "Word ids never need one"),
        (kit.check_encoder_forward, whole_body(False), "rebuilds all their activations"),
        (kit.check_encoder_forward, lambda model, ids: model(ids.requires_grad_()), "floating point"),
    ],
)
def test_wrong_answers(check, answer, advice):
    mark = check(answer)
    assert mark.status == "failed" and advice in mark.message


def test_a_right_answer_passes_and_the_random_state_is_kept():
    before = torch.get_rng_state()
    assert kit.check_lean_forward(staged()).passed
    assert torch.equal(before, torch.get_rng_state())


def test_a_stub_is_not_a_failure():
    def stub(model, images):
        raise NotImplementedError

    assert kit.check_lean_forward(stub).status == "unwritten"
