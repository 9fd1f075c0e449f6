"""Each claim of lesson 05, in plain PyTorch on the real library."""

import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from helpers import kit, track_memory
from helpers.models.bert import small_bert
from helpers.scenarios.bert import enabling_method

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")]


class Case:
    def __init__(self, device, adapters=False, **config):
        torch.manual_seed(0)
        self.model = kit.BertClassifier(small_bert(width=32, **config)).to(device)
        self.bert = (self.model.add_adapters() if adapters else self.model).bert
        self.batch, self.labels = kit.bert_batch(8, 48, device=device)
        self.dummy = torch.ones(1, device=device, requires_grad=True)
        self.right = self.step()
        self.plain_peak = self.peak

    def encode(self, *_):
        return self.bert(*self.batch).pooler_output

    def enable(self, *options):
        getattr(self.bert, enabling_method(self.bert))(*options)

    def step(self, encode=None):
        """BERT's gradients. The runs of its layers, and whether each was recorded, are kept as well."""
        self.model.zero_grad()
        torch.manual_seed(1)
        self.recorded = []
        hook = self.bert.encoder.layer[0].attention.register_forward_pre_hook(
            lambda *_: self.recorded.append(torch.is_grad_enabled())
        )
        with kit.layer_runs(self.bert) as self.runs, track_memory(self.model) as trace:
            cross_entropy(self.model.head((encode or self.encode)()), self.labels).backward()
        hook.remove()
        self.peak = trace.peak
        return {name: p.grad.clone() for name, p in self.bert.named_parameters() if p.grad is not None}

    def assert_right(self, encode=None):
        assert self.right
        torch.testing.assert_close(self.step(encode), self.right)


@pytest.fixture
def case(device):
    return Case(device)


def reentrant(function, *arguments):
    return partial(checkpoint, function, *arguments, use_reentrant=True)


def arithmetic(encode):
    with FlopCounterMode(display=False) as counter:
        if (output := encode()).requires_grad:
            output.sum().backward()
    return counter.get_total_flops()


def test_integer_inputs_make_it_smaller_and_faster_by_removing_backward(case):
    broken = reentrant(case.encode, *case.batch)
    assert len(case.right) == 103 and case.step(broken) == {}
    assert case.runs == [1] * 6 and case.peak < 0.2 * case.plain_peak
    assert case.model.head.weight.grad is not None
    assert arithmetic(broken) < 0.4 * arithmetic(case.encode)


def test_integer_inputs_make_it_worse(device):
    def accuracy(use_reentrant):
        torch.manual_seed(0)
        model = kit.BertClassifier(small_bert(layers=2)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for seed in range(40):
            batch, labels = kit.bert_batch(16, 6, seed=seed, device=device)
            optimizer.zero_grad()
            pooled = checkpoint(lambda *b: model.bert(*b).pooler_output, *batch, use_reentrant=use_reentrant)
            cross_entropy(model.head(pooled), labels).backward()
            optimizer.step()
        batch, labels = kit.bert_batch(200, 6, seed=1000, device=device)
        return (model.eval()(*batch).argmax(1) == labels).float().mean()

    assert accuracy(True) < 0.7 < 0.8 < accuracy(False)


def test_ids_cannot_require_a_gradient_but_a_dummy_or_float_ids_can(case):
    ids, mask, segments = case.batch
    with pytest.raises(RuntimeError, match="floating point"):
        ids.requires_grad_()
    case.assert_right(reentrant(case.encode, case.dummy))
    floats = ids.float().requires_grad_()
    case.assert_right(reentrant(lambda f: case.bert(f.long(), mask, segments).pooler_output, floats))


def test_a_model_output_is_lost_without_a_warning(case):
    def run(_):
        return case.bert(*case.batch)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert case.step(lambda: reentrant(run, case.dummy)().pooler_output) == {}
    case.assert_right(lambda: reentrant(lambda d: run(d).to_tuple(), case.dummy)()[1])
    case.assert_right(lambda: checkpoint(run, case.dummy, use_reentrant=False).pooler_output)


def test_unpacking_gives_the_keys(case):
    first, second = case.bert(*case.batch)
    assert (first, second) == ("last_hidden_state", "pooler_output")


def test_a_reentrant_checkpoint_refuses_keywords(case):
    with pytest.raises(ValueError, match="Unexpected keyword arguments"):
        checkpoint(case.bert, case.batch[0], attention_mask=case.batch[1], use_reentrant=True)


def test_one_checkpoint_saves_only_if_something_large_comes_after(case, device):
    case.assert_right(lambda: checkpoint(case.encode, *case.batch, use_reentrant=False))
    assert case.runs == [2] * 6 and case.peak > 0.95 * case.plain_peak

    second = small_bert(width=32).to(device)

    def both(call):
        return second(inputs_embeds=call(*case.batch).last_hidden_state).pooler_output

    right, peak = case.step(lambda: both(case.bert)), case.peak
    found = case.step(lambda: both(partial(checkpoint, case.bert, use_reentrant=False)))
    torch.testing.assert_close(found, right)
    assert case.peak < 0.65 * peak


def test_the_librarys_default_is_non_reentrant_under_its_old_name(case):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        case.bert.gradient_checkpointing_enable()
    renamed = enabling_method(case.bert) == "activation_checkpointing_enable"
    assert any(issubclass(warning.category, FutureWarning) for warning in seen) == renamed
    case.assert_right()
    assert case.recorded == [True, True] and case.runs == [2] * 6 and case.peak < 0.35 * case.plain_peak


def test_the_old_config_flag_still_works(case, device):
    flagged = Case(device, gradient_checkpointing=True)
    assert flagged.runs == [2] * 6
    torch.testing.assert_close(flagged.right, case.right)


def test_an_empty_dict_leaves_the_choice_to_pytorch(case):
    case.enable({})
    with pytest.warns(UserWarning, match="use_reentrant"):
        case.assert_right()
    assert case.recorded == [False, True]


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_frozen_embeddings_need_the_hook_only_when_reentrant(device, use_reentrant, adapters):
    case = Case(device, adapters)
    case.bert.embeddings.requires_grad_(False)
    case.bert.pooler.requires_grad_(False)
    case.right = case.step()
    assert len(case.right) == (24 if adapters else 96)
    case.enable({"use_reentrant": use_reentrant})
    case.assert_right()
    case.bert.disable_input_require_grads()
    torch.testing.assert_close(case.step(), {} if use_reentrant else case.right)


def test_the_hook_does_not_help_a_checkpoint_around_the_whole_model(case):
    case.bert.enable_input_require_grads()
    assert case.step(reentrant(case.encode, *case.batch)) == {}


def test_eval_mode_turns_checkpointing_off(case):
    case.model.eval()
    case.right, peak = case.step(), case.peak
    case.enable()
    case.assert_right()
    assert case.runs == [1] * 6 and case.peak == pytest.approx(peak, rel=0.02)


def test_selective_checkpointing_lies_between(case):
    plain = arithmetic(case.encode)
    case.enable()
    case.step()
    least, most = case.peak, arithmetic(case.encode)
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    case.enable({"use_reentrant": False, "context_fn": keep})
    case.assert_right()
    assert least < case.peak < case.plain_peak
    assert plain <= arithmetic(case.encode) < (plain + most) / 2


def test_a_saved_bert_loads_offline_in_eval_mode_and_quietly(tmp_path, capfd):
    saved = small_bert(layers=1)
    saved.save_pretrained(tmp_path)
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    loaded = kit.load_bert(str(tmp_path))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
    assert not loaded.training and not kit.load_bert().training and not kit.BertClassifier(loaded).training
    assert capfd.readouterr().err == "" and transformers.logging.get_verbosity() == verbosity


def test_offline_forbids_the_download(monkeypatch):
    def refuse(*_):
        pytest.fail("it reached for the network")

    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("socket.socket.connect", refuse)
    with pytest.raises(OSError, match="CLINIC_OFFLINE forbids downloads"):
        kit.load_bert("nobody/not-on-this-disk")


def test_bad_input_is_explained(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a gpt2 model"):
        kit.load_bert(str(tmp_path))
    with pytest.raises(TypeError, match="bert-base-uncased"):
        kit.load_bert(True)
    with pytest.raises(ValueError, match="at least 1 sentence of 4"):
        kit.bert_batch(2, 1)


def test_a_missing_library_gets_a_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="%pip install"):
        kit.load_bert()


def test_the_kit_does_not_import_the_library():
    code = "import sys, helpers.kit; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


@pytest.mark.parametrize("seed", range(5))
def test_labels_follow_the_words_that_are_not_padding(seed):
    (ids, mask, _), labels = kit.bert_batch(9, 4 + 3 * seed, seed=seed)
    for row, kept, label in zip(ids, mask, labels, strict=True):
        words = row[kept.bool()][1:].tolist()
        assert label == (sum(word % 2 for word in words) > len(words) / 2)


def test_adding_adapters_twice_adds_them_once():
    model = kit.BertClassifier(small_bert(layers=1)).add_adapters().add_adapters()
    trainable = [m for m in model.bert.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad]
    assert len(trainable) == 4
