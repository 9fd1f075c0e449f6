"""Right and wrong answers to lesson 01's exercises. The solutions run in test_notebooks.py."""

from functools import partial

import pytest
import torch
from marks import judge, table
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import kit

pytestmark = pytest.mark.slow
lean, reentrant = partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)


def plain(function, *inputs):
    return function(*inputs)


def by_halves(stage, x):
    x = lean(lambda v: stage.entry(v).relu(), x)
    return lean(lambda v: (v + stage.residual(v)).relu(), x)


def with_a_dummy(stage, x):
    return reentrant(lambda v, _: stage(v), x, torch.ones(1, device=x.device, requires_grad=True))


def staged(
    call=lean, freeze=(), stage2=None, needs_grad=False, only=("stage1", "stage2", "stage3", "stage4")
):
    def forward(model, x):
        maps, x = [], x.requires_grad_(needs_grad)
        for name in freeze:
            model.backbone.get_submodule(name).requires_grad_(False)
        for name, stage in model.backbone.named_children():
            how = stage2 if name == "stage2" else None
            if how == "attribute":
                stage.requires_grad = False
            if how == "each parameter":
                for parameter in stage.parameters():
                    parameter.requires_grad = False
            with torch.set_grad_enabled(how != "no_grad"):
                x = (call if name in only else plain)(stage, x)
            x = x.detach() if how == "detach" else x
            maps.append(x.detach() if how == "detach for the neck" else x)
        return model.head(model.neck(*maps))

    return forward


def whole_backbone(model, x):
    return model.head(model.neck(*lean(model.backbone, x)))


def layered(call=lean, embed=lambda words: words, layers=slice(None)):
    def forward(model, ids):
        words = embed(model.body.embedding(ids))
        for layer in model.body.layers[layers]:
            words = call(layer, words)
        return model.head(words.mean(1))

    return forward


def sequential(segments):
    def forward(model, ids):
        body = nn.Sequential(*model.body.layers)
        words = checkpoint_sequential(body, segments, model.body.embedding(ids), use_reentrant=False)
        return model.head(words.mean(1))

    return forward


def whole_body(call):
    return lambda model, ids: model.head(call(model.body, ids).mean(1))


def lambda_in_a_loop(model, ids):
    words = model.body.embedding(ids)
    for layer in model.body.layers:
        words = lean(lambda w: layer(w), words)  # noqa: B023
    return model.head(words.mean(1))


FROZEN = {"freeze": ["stage2"]}
CASES = table(
    kit.check_lean_forward,
    {
        "each stage": staged(),
        "half stages": staged(by_halves),
        "the last stage plain": staged(only=("stage1", "stage2", "stage3")),
        "reentrant, images require grad": staged(reentrant, needs_grad=True),
    },
    {
        "reentrant": (staged(reentrant), "No gradient is left for `backbone`", "unlinked"),
        "the plain model": (lambda model, x: model(x), "100% of the plain", "no checkpoint"),
        "one segment": (whole_backbone, "`backbone.stage1`", "long segment"),
        "late stages only": (staged(only=("stage3", "stage4")), "`backbone.stage1` and", "left out"),
        "a map detached": (staged(stage2="detach for the neck"), "`backbone.stage1` and", "cut"),
        "no_grad": (torch.no_grad()(staged()), "No gradient is left for the model", "no_grad"),
        "no return": (lambda model, x: None, "returned `NoneType`"),
        "no head": (lambda model, x: model.neck(*model.backbone(x)), "has shape"),
        "softmax": (lambda model, x: model(x).softmax(1), "softmax of the right"),
        "a typo": (lambda model, x: model.stage1(x), "`AttributeError` (test_checkpoint_exercises.py, line"),
    },
)
CASES += table(
    kit.check_frozen_forward,
    {
        "by flag": staged(**FROZEN),
        "each parameter": staged(by_halves, stage2="each parameter"),
        "reentrant with a dummy": staged(with_a_dummy, **FROZEN),
    },
    {
        "not frozen": (staged(), "not frozen"),
        "the module's attribute": (staged(stage2="attribute"), "only makes an attribute"),
        "detached for the neck": (staged(stage2="detach for the neck"), "comes by another"),
        "no_grad": (staged(stage2="no_grad"), "runs `backbone.stage2` with", "no_grad"),
        "detach": (staged(stage2="detach"), "back to `backbone.stage1`", "cut"),
        "stage 1 too": (staged(freeze=["stage1", "stage2"]), "frozen `backbone.stage1`", "frozen"),
        "no checkpoint": (staged(plain, **FROZEN), "100%", "no checkpoint"),
        "reentrant": (staged(reentrant, **FROZEN), "No gradient is left", "unlinked"),
    },
)
CASES += table(
    kit.check_encoder_forward,
    {"each layer": layered(), "reentrant after the embedding": layered(reentrant), "in pairs": sequential(3)},
    {
        "a lambda in a loop": (lambda_in_a_loop, "replay called `body.layers.5`", "late binding"),
        "whole, reentrant": (whole_body(reentrant), "only integers", "unlinked"),
        "whole": (whole_body(lean), "`body.layers.0`", "long segment"),
        # Not two segments: they nearly tie for the peak, and the winner depends on the release of torch.
        "four segments, the last of three layers": (sequential(4), "The target is 50%", "left out"),
        "no checkpoint": (layered(plain), "100%", "no checkpoint"),
        "embedding detached": (layered(embed=torch.detach), "`body.embedding`", "cut"),
        "a layer skipped": (layered(layers=slice(5)), "logits differ"),
        "ids require grad": (lambda model, ids: model(ids.requires_grad_()), "floating point"),
        "the list called": (
            lambda model, ids: model.body.layers(ids),
            "`NotImplementedError` (test_checkpoint",
        ),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
