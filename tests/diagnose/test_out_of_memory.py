"""After running out of memory, the instruments say what was alive, and advise by the largest share."""

import re

import pytest
import torch
from diagnose.training_loops import blamed_line, update
from torch import nn

from helpers import track_memory, watch

MIB = 2**20


def run_out():
    """As a GPU does, for a request that is small beside what is alive."""
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 KiB.")  # culprit


def refused():
    torch.empty(2**46)  # culprit


CASES = pytest.mark.parametrize(
    ("width", "batch", "fail", "advice"),
    [
        (16, 2**14, run_out, "largest share is activations"),
        (512, 1, run_out, "largest share is optimizer state"),
        (16, 2**14, refused, "larger than all of that"),
    ],
)


def program(width, batch):
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())))
    return model, torch.optim.Adam(model.parameters()), torch.randn(batch, width)


@CASES
def test_watch(width, batch, fail, advice):
    model, optimizer, x = program(width, batch)
    with pytest.raises(RuntimeError), watch(model) as report:
        update(optimizer, model(x).mean())
        optimizer.zero_grad()
        (lambda loss: fail())(model(x).mean())
    (finding,) = report.findings
    assert finding.code == "out-of-memory" and advice in finding.fix and "culprit" in blamed_line(finding)
    assert batch == 1 or ("4.0 MiB of activations" in finding.message and "`Tanh` (4.0" in finding.message)


@CASES
def test_track_memory(width, batch, fail, advice):
    model, optimizer, x = program(width, batch)
    update(optimizer, model(x).mean())
    with pytest.raises(RuntimeError, match="memory"), track_memory(model, optimizer) as trace:
        (lambda loss: fail())(model(x).mean())
    assert advice in trace.out_of_memory and trace.out_of_memory in repr(trace)
    assert batch == 1 or trace.peak == 5 * MIB  # four results of Tanh, and the last one's input


def test_a_deep_models_table_groups_like_layers():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(32)))
    with track_memory(model) as trace:
        model(torch.randn(512, 64)).sum().backward()
    assert re.search(r"3\d × Linear", repr(trace)) and re.search(r"3\d × GELU", repr(trace)), trace
