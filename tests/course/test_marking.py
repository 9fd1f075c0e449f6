"""What holds for every check: stubs, errors, the random state, and verdicts that a GPU would not change."""

import random
import sys

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell
from rehearsals.pretend_gpu import pretend_gpu
from torch.nn.functional import cross_entropy, one_hot
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from helpers import kit, track_memory
from helpers.course.build import execute


def summed(logits, targets, weights):
    return cross_entropy(logits, targets, weights, reduction="sum"), weights[targets[targets >= 0]].sum()


def test_only_the_stubs_own_raise_is_your_turn():
    def stub(*arguments):
        raise NotImplementedError

    def calls_a_stub(*arguments):
        return stub()

    def says_more(*arguments):
        raise NotImplementedError("no padding yet")

    assert kit.check_weighted_loss(stub).status == "unwritten"
    for answer in calls_a_stub, says_more:
        mark = kit.check_weighted_loss(answer)
        assert mark.status == "failed" and "`NotImplementedError` (test_marking.py, line" in mark.message
    assert "without calling it" in kit.check_weighted_loss(None).message


def test_the_random_state_is_kept():
    before = torch.get_rng_state(), random.getstate()
    assert kit.check_weighted_loss(lambda *given: random.random() < 1 and summed(*given)).passed
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


class Workspace(TorchDispatchMode):
    """Each convolution takes 32 MiB while it runs, as cuDNN's may."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        workspace = torch.empty(2**25 if "convolution" in str(function) else 0, dtype=torch.uint8)
        result = function(*args, **(kwargs or {}))
        del workspace
        return result


@pytest.mark.slow
def test_workspace_changes_no_mark():
    def joined(net, batches):
        images, labels = map(torch.cat, zip(*batches, strict=True))
        cross_entropy(net(images), labels).backward()

    def each_stage(model, x):
        maps = [x := checkpoint(stage, x, use_reentrant=False) for stage in model.backbone.children()]
        return model.head(model.neck(*maps))

    def marks():
        return [kit.check_ragged_backward(joined), kit.check_lean_forward(each_stage)]

    usual = marks()
    with Workspace():
        with track_memory() as trace:
            kit.LeNet()(torch.ones(1, 3, 32, 32))
        assert trace.peak > 2**25 and marks() == usual
    assert [mark.passed for mark in usual] == [False, True]


BAD_INDICES = {
    "index": lambda x, y, w: (summed(x, y, w)[0], w[y].sum()),
    "gather": lambda x, y, w: (-x.log_softmax(1).gather(1, y[:, None]).sum(), 1),
    "one_hot": lambda x, y, w: (summed(x, y, w)[0], (one_hot(y, 4) * w).sum()),
    "another padding": lambda x, y, w: (cross_entropy(x, y, w, ignore_index=0, reduction="sum"), 1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the rehearsals are kept working on Linux only")
@pytest.mark.parametrize("answer", BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_never_reaches_the_pretend_gpu(answer):
    on_cpu = kit.check_weighted_loss(answer)
    with pretend_gpu() as record:
        assert kit.check_weighted_loss(answer) == on_cpu and kit.check_weighted_loss(summed).passed
    assert "test_marking.py, line" in on_cpu.message and record.gpu_calls and not record.faults


@pytest.mark.cuda
@pytest.mark.parametrize("answer", BAD_INDICES.values(), ids=BAD_INDICES)
def test_cuda_still_works_after_a_bad_index(answer):
    assert kit.check_weighted_loss(answer).status == "failed"
    assert kit.check_weighted_loss(summed).passed


@pytest.mark.slow
def test_an_error_names_its_cell_and_line_in_the_kernel_and_on_the_ranks():
    cells = [
        "from helpers import kit",
        "def typo(model, *more):\n    model\n    return model.nothing",
        "kit.check_lean_forward(typo)",
        "kit.check_distribute(typo)",
    ]
    notebook = execute(nbformat.v4.new_notebook(cells=list(map(new_code_cell, cells))))
    for cell in notebook.cells[2:]:
        assert "`AttributeError` (cell [2], line 3)" in cell.outputs[-1].data["text/plain"]
