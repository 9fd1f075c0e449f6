"""Right and wrong answers to lesson 05's exercises."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from marks import judge, table
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from helpers import kit
from helpers.scenarios.bert import enabling_method

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")
reentrant = partial(checkpoint, use_reentrant=True)
keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def through_vectors(*, inside=True, masked=True, argument="vectors", **options):
    def forward(model, ids, mask, segments):
        vectors = model.bert.get_input_embeddings()(ids)

        def run(given):
            words = given if argument == "vectors" else vectors
            output = model.bert(None, mask if masked else None, segments, inputs_embeds=words)
            return output.pooler_output if inside else output

        dummy = torch.ones(1, device=ids.device, requires_grad=True)
        output = reentrant(run, {"ids": ids, "dummy": dummy}.get(argument, vectors), **options)
        return model.head(output if inside else output.pooler_output)

    return forward


def with_the_head(model, ids, mask, segments):
    def run(vectors, mask, segments):
        return model.head(model.bert(None, mask, segments, inputs_embeds=vectors)[1])

    return reentrant(run, model.bert.embeddings.word_embeddings(ids), mask, segments)


def through_the_table(model, ids, mask, segments):
    def run(table):
        return model.bert(None, mask, segments, inputs_embeds=embedding(ids, table, 0)).to_tuple()

    return model.head(reentrant(run, model.bert.get_input_embeddings().weight)[1])


def embedded_twice(model, ids, mask, segments):
    vectors = model.bert.embeddings(ids)
    return model.head(reentrant(lambda v: model.bert(None, mask, segments, inputs_embeds=v)[1], vectors))


def with_a_dummy(model, *batch):
    dummy = torch.ones(1, device=batch[0].device, requires_grad=True)
    return model.head(reentrant(lambda one: one * model.bert(*batch).pooler_output, dummy))


def setting_up(*, enable=True, train=True, hook=True, then=id, layers=range(6), **options):
    def set_up(model):
        if enable:
            getattr(model.bert, enabling_method(model.bert))({"use_reentrant": False, **options})
        for number, layer in enumerate(model.bert.encoder.layer):
            layer.gradient_checkpointing = number in layers
        if not hook:
            model.bert.disable_input_require_grads()
        model.train(train)
        then(model)

    return set_up


def by_hand(layers):
    def set_up(model):
        for layer in model.bert.encoder.layer[layers]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        model.train()

    return set_up


CASES = table(
    kit.check_reentrant_bert,
    {"vectors": through_vectors(), "the head inside": with_the_head, "the table": through_the_table},
    {
        "a dummy": (with_a_dummy, "has a dummy"),
        "a dummy and a closure": (through_vectors(argument="dummy"), "has a dummy"),
        "the argument ignored": (through_vectors(argument="ignored"), "a second time", "closure"),
        "ModelOutput": (through_vectors(inside=False), "No gradient is left for `bert`", "container"),
        "ids and a closure": (through_vectors(argument="ids"), "only integers", "unlinked"),
        "non-reentrant": (through_vectors(use_reentrant=False), "0 reentrant checkpoints and 1"),
        "no mask": (through_vectors(masked=False), "without the mask."),
        "not rewound": (through_vectors(preserve_rng_state=False), "preserve_rng_state", "random"),
        "no checkpoint": (lambda model, *batch: model(*batch), "0 reentrant checkpoints and 0"),
        "embedded twice": (embedded_twice, "runs twice"),
        "no head": (lambda model, *batch: model.bert(*batch), "Return the logits"),
    },
)
CASES += table(
    kit.check_adapter_training,
    {
        "the library's": setting_up(),
        "reentrant": setting_up(use_reentrant=True),
        "by hand": by_hand(slice(6)),
    },
    {
        "no train()": (setting_up(train=False), "`model.train()`"),
        "only train()": (setting_up(enable=False, layers=()), "100%", "no checkpoint"),
        "a copy": (lambda model: deepcopy(model).train(), "returns another model"),
        "no hook": (setting_up(use_reentrant=True, hook=False), "the library's hook", "unlinked"),
        "unfrozen": (setting_up(then=lambda m: m.bert.embeddings.requires_grad_()), "`bert.embeddings`"),
        "all frozen": (setting_up(then=lambda m: m.bert.requires_grad_(False)), "No gradient", "frozen"),
        "selective": (setting_up(context_fn=keep_products), "The target is 50%", "selective"),
        "two layers": (setting_up(layers=(0, 1)), "`bert.encoder.layer.2`", "left out"),
        "flags alone": (setting_up(enable=False), "never enabled"),
    },
)
CASES += table(
    kit.check_three_layers,
    {
        "the first three": setting_up(layers=(0, 1, 2)),
        "every other, reentrant": setting_up(layers=(0, 2, 4), use_reentrant=True),
        "by hand": by_hand(slice(1, 4)),
    },
    {
        "the last three": (setting_up(layers=(3, 4, 5)), "last layer is replayed first"),
        "the odd ones": (setting_up(layers=(1, 3, 5)), "last layer is replayed first"),
        "two": (setting_up(layers=(0, 1)), "2 of the three"),
        "none": (lambda model: None, "0 of the three"),
        "all": (setting_up(), "6 layers are replayed"),
        "flags alone": (setting_up(enable=False, layers=(0, 1, 2)), "never enabled"),
        "selective": (setting_up(layers=(0, 1, 2), context_fn=keep_products), "The target", "selective"),
        "eval": (setting_up(layers=(0, 1, 2), train=False), "`model.train()`"),
    },
)


@pytest.mark.parametrize("case", CASES)
def test_answers(case):
    judge(case)
