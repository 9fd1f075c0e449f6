"""Compiled code is also run as written, and saved-tensor hooks are held to what they were given."""

import gc

import pytest
import torch
from diagnose.training_loops import mlp, update
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from helpers import audit, compare, watch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def codes(report):
    return [finding.code for finding in report.findings]


def miscompiled(model, change):
    return torch.compile(model, backend=lambda graph, _: lambda *args: tuple(map(change, graph(*args))))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda out: out, []),
        (lambda out: 2 * out, ["scaled-gradient"]),
        (lambda out: out + 1, ["wrong-gradient"]),
        (lambda out: out[9, 9, 9], ["step-fails"]),
    ],
)
def test_compiled_code_is_judged_as_written(change, expected):
    model, x = mlp(), torch.randn(4, 8)
    fast = miscompiled(model, change)
    compared = compare(
        model, lambda m: m(x).square().mean().backward(), lambda m: fast(x).square().mean().backward()
    )
    audited = audit(model, lambda: checkpoint(fast, x, use_reentrant=False).square().mean())
    for report in compared, audited:
        assert codes(report) == expected and report.ok == (not expected) and "eagerly" in repr(report), report
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_compiler_that_draws_other_random_numbers_is_unchecked():
    model, x = mlp(nn.Dropout()), torch.randn(4, 8)
    fast = torch.compile(model, backend=lambda graph, _: lambda *args: (torch.rand(1), graph(*args))[1])
    report = audit(model, lambda: checkpoint(fast, x, use_reentrant=False).square().mean())
    assert not report.findings and "other random numbers" in report.unchecked[0], report


@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak_around_a_compiled_model(leaks):
    class Net(nn.Linear):
        def forward(self, x):
            return (logits := super().forward(x)).square().mean(), logits

    model, kept = torch.compile(Net(8, 64), backend="aot_eager"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model) as report:
        for _ in range(20):
            loss, logits = model(torch.randn(32, 8))
            update(optimizer, loss)
            kept.append(logits if leaks else loss.item())
    assert codes(report) == (["graph-growth"] if leaks else []) and report.ok != leaks, report


@pytest.mark.parametrize(
    ("pack", "unpack", "expected", "words"),
    [
        (lambda t: t.detach().clone(), lambda t: t, [], "returned what they were given"),
        (lambda t: t.detach().bfloat16(), lambda t: t.float(), [], "rounded values"),
        (lambda t: t.detach().round(), lambda t: t, ["wrong-gradient"], "other values"),
        (lambda t: t.detach().flip(0), lambda t: t, ["wrong-gradient"], "other values"),
    ],
)
def test_saved_tensor_hooks(pack, unpack, expected, words):
    model, x = mlp(), torch.randn(4, 8)

    def step():
        with saved_tensors_hooks(pack, unpack):
            return model(x).square().mean()

    report = audit(model, step)
    assert codes(report) == expected and not report.unchecked and words in " ".join(repr(report).split())


def test_a_tensor_that_is_overwritten_behind_a_hook():
    model, x = mlp(), torch.randn(4, 8)

    def step():
        with saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
            return model(x).sigmoid().add_(1).square().mean()

    assert codes(audit(model, step)) == ["wrong-gradient"]


def test_no_advice_repeats_what_the_code_does():
    model, x = mlp(), torch.randn(4, 8)
    report = audit(model, lambda: checkpoint(model, x, use_reentrant=False, determinism_check="typo").sum())
    assert codes(report) == ["step-fails"] and "use_reentrant" not in report.findings[0].fix


def test_a_cycle_is_named_while_the_collector_is_off():
    class Result:
        def __init__(self, value):
            self.value, self.family = value, [self]

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gc.disable()
    try:
        with watch(model) as report:
            for _ in range(14):
                update(optimizer, Result(model(torch.randn(8, 8))).value.mean())
    finally:
        gc.enable()
    (finding,) = report.findings
    assert "`self.family[0]`" in finding.message and "detach" not in finding.fix


@pytest.mark.slow
def test_switching_adapters_before_backward():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = get_peft_model(
        LlamaForCausalLM(LlamaConfig(vocab_size=99, use_cache=False, **sizes)), LoraConfig(r=2)
    )
    model.add_adapter("other", LoraConfig(r=2))
    model.gradient_checkpointing_enable()
    ids = torch.randint(99, (2, 12))

    def step():
        losses = []
        for name in "default", "other":
            model.set_adapter(name)
            losses.append(model(input_ids=ids, labels=ids).loss)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
        return sum(losses)

    finding = audit(model.train(), step).findings[0]
    assert "active_adapter" in finding.message and "backward on each loss before" in finding.fix, finding
