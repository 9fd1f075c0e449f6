"""`audit` on Hugging Face's BERT and GPT-2, with dropout on."""

import linecache
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from helpers import audit
from helpers.models.bert import small_bert
from helpers.scenarios.bert import enabling_method

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")


class Case:
    def __init__(self, kind, device):
        if kind == "bert":
            self.body = small_bert(layers=2, width=16)
            self.embeddings = [self.body.embeddings]
        else:
            sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 16}
            config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
            self.body = transformers.GPT2Model(config)
            self.embeddings = [self.body.wte, self.body.wpe]
        self.model = nn.ModuleDict({"body": self.body, "head": nn.Linear(16, 50)}).to(device).train()
        self.ids = torch.randint(1, 50, (4, 12), device=device)
        self.mask = torch.ones_like(self.ids)
        self.mask[1, -3:] = 0
        self.dummy = torch.ones(1, device=device, requires_grad=True)

    def output(self, *_):
        return self.body(self.ids, attention_mask=self.mask)

    def hidden(self, *_):
        return self.output().last_hidden_state

    def enable(self, **options):
        getattr(self.body, enabling_method(self.body))(options)

    def audit(self, hidden=None, bf16=False):
        def step():
            with torch.autocast(self.ids.device.type, torch.bfloat16, enabled=bf16):
                logits = self.model.head((hidden or self.hidden)())
                return cross_entropy(logits.flatten(0, 1), self.ids.flatten())

        return audit(self.model, step)


@pytest.fixture(params=["bert", "gpt2"])
def case(request, device):
    return Case(request.param, device)


precisions = pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
modes = pytest.mark.parametrize("use_reentrant", [False, True])


def only(report, code):
    assert [finding.code for finding in report.findings] == [code], report
    assert report.findings[0].file == __file__, report
    return report.findings[0]


@precisions
@modes
def test_the_librarys_checkpointing_passes(case, use_reentrant, bf16):
    case.enable(use_reentrant=use_reentrant)
    report = case.audit(bf16=bf16)
    assert report.ok and "With 2 checkpoint calls" in report.notes[0], report


@precisions
@modes
def test_a_sound_checkpoint_around_the_whole_model_passes(case, use_reentrant, bf16):
    report = case.audit(lambda: checkpoint(case.hidden, case.dummy, use_reentrant=use_reentrant), bf16)
    assert report.ok, report


@precisions
@pytest.mark.parametrize("operation", ["addmm", "bmm"])
def test_selective_checkpointing_passes(case, operation, bf16):
    keep = partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, operation).default])
    case.enable(use_reentrant=False, context_fn=keep)
    report = case.audit(bf16=bf16)
    assert report.ok, report


@modes
def test_a_language_model_with_tied_weights_and_its_own_loss_passes(device, use_reentrant):
    case = Case("gpt2", device)
    model = transformers.GPT2LMHeadModel(case.body.config).to(device)
    getattr(model, enabling_method(model))({"use_reentrant": use_reentrant})
    report = audit(model, lambda: model(case.ids, labels=case.ids).loss)
    assert report.ok, report


@precisions
@pytest.mark.parametrize("hook", [False, True])
def test_integer_inputs(case, hook, bf16):
    if hook:
        case.body.enable_input_require_grads()
    report = case.audit(lambda: checkpoint(case.hidden, case.ids, case.mask, use_reentrant=True), bf16)
    finding = only(report, "missing-gradient")
    assert "integers" in finding.message and "use_reentrant=False" in finding.fix
    assert "checkpoint(case.hidden" in linecache.getline(finding.file, finding.line)
    used = {f"body.{name}" for name, _ in case.body.named_parameters() if "pooler" not in name}
    assert set(finding.parameters) == used


def test_a_model_output(case):
    report = case.audit(lambda: checkpoint(case.output, case.dummy, use_reentrant=True).last_hidden_state)
    finding = only(report, "missing-gradient")
    assert "ModelOutput" in finding.message and finding.lesson == "05_transformers"


def test_keyword_arguments(case):
    report = case.audit(
        lambda: checkpoint(case.body, case.ids, attention_mask=case.mask, use_reentrant=True)[0]
    )
    finding = only(report, "step-fails")
    assert "keyword" in finding.message and "use_reentrant=False" in finding.fix
    assert "cause is unknown" not in finding.message


def test_unpacking_is_not_blamed_on_checkpoints(case):
    def hidden():
        first, *_ = case.output()
        return first

    case.enable(use_reentrant=False)
    assert "they are not the cause" in only(case.audit(hidden), "step-fails").message


@modes
def test_frozen_embeddings(case, use_reentrant):
    for module in case.embeddings:
        module.requires_grad_(False)
    case.enable(use_reentrant=use_reentrant)
    assert case.audit().ok
    case.body.disable_input_require_grads()
    report = case.audit()
    if use_reentrant:
        assert len(only(report, "missing-gradient").parameters) in (24, 32)
    else:
        assert report.ok, report


@precisions
@modes
def test_dropout_that_does_not_repeat(case, use_reentrant, bf16):
    case.enable(use_reentrant=use_reentrant, preserve_rng_state=False)
    assert "andom" in only(case.audit(bf16=bf16), "wrong-gradient").message


def test_eval_mode_is_not_a_pass(case):
    case.enable(use_reentrant=False)
    case.model.eval()
    report = case.audit()
    assert not report.ok and not report.findings and "train()" in report.unchecked[0]
    assert not case.body.training
