import pytest
import torch
from torch.utils.checkpoint import checkpoint

from helpers import kit
from helpers.scenarios.bert import enabling_method

pytestmark = pytest.mark.slow

pytest.importorskip("transformers")


def assert_mark(mark, words):
    assert mark.passed == (words == "Correct") and words in repr(mark), mark


def through_vectors(*, use_reentrant=True, inside=True, masked=True, as_argument=True, **options):
    def forward(model, ids, mask, segments):
        vectors = model.bert.get_input_embeddings()(ids)

        def run(given):
            words = given if as_argument else vectors
            output = model.bert(None, mask if masked else None, segments, inputs_embeds=words)
            return output.pooler_output if inside else output

        output = checkpoint(run, vectors if as_argument else ids, use_reentrant=use_reentrant, **options)
        return model.head(output if inside else output.pooler_output)

    return forward


def with_a_dummy(model, *batch):
    dummy = torch.ones(1, device=batch[0].device, requires_grad=True)
    return model.head(checkpoint(lambda _: model.bert(*batch).pooler_output, dummy, use_reentrant=True))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (through_vectors(), "Correct"),
        (with_a_dummy, "looked up inside"),
        (through_vectors(inside=False), "not a `ModelOutput`"),
        (through_vectors(as_argument=False), "merely refers to"),
        (through_vectors(use_reentrant=False), "not inside one reentrant"),
        (through_vectors(masked=False), "logits differ"),
        (through_vectors(preserve_rng_state=False), "preserve_rng_state"),
        (lambda model, *batch: model(*batch), "not inside one reentrant"),
        (lambda model, *batch: model.bert(*batch), "Return the logits"),
    ],
)
def test_reentrant_answers(forward, words):
    assert_mark(kit.check_reentrant_bert(forward), words)


def setting_up(*, enable=True, train=True, hook=True, unfreeze=False, layers=range(6), **options):
    def set_up(model):
        if enable:
            getattr(model.bert, enabling_method(model.bert))({"use_reentrant": False, **options})
            for number, layer in enumerate(model.bert.encoder.layer):
                layer.gradient_checkpointing = number in layers
        if not hook:
            model.bert.disable_input_require_grads()
        if unfreeze:
            model.bert.embeddings.requires_grad_()
        if train:
            model.train()

    return set_up


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        (setting_up(), "Correct"),
        (setting_up(use_reentrant=True), "Correct"),
        (setting_up(train=False), "`model.train()`"),
        (setting_up(enable=False), "The target is 50%"),
        (setting_up(use_reentrant=True, hook=False), "the library's hook"),
        (setting_up(unfreeze=True), "trainable now"),
    ],
)
def test_adapter_answers(set_up, words):
    assert_mark(kit.check_adapter_training(set_up), words)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ((0, 1, 2), "Correct"),
        ((0, 2, 4), "Correct"),
        ((3, 4, 5), "still holds its activations"),
        ((1, 3, 5), "still holds its activations"),
        ((0, 1), "2 of the three"),
        (range(6), "6 layers are replayed"),
    ],
)
def test_three_layer_answers(layers, words):
    assert_mark(kit.check_three_layers(setting_up(layers=layers)), words)
