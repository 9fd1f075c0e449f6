"""What a room of learners does: share a machine, rerun cells, click too early, interrupt, and toggle."""

import gc
import random
import subprocess
import sys
import threading
import time
from collections import Counter

import ipywidgets
import psutil
import pytest
import torch
from jupyter_client import KernelManager
from matplotlib.figure import Figure

from helpers import kit
from helpers.panels.controls import Toggle
from helpers.panels.panel import Panel
from helpers.panels.view import View
from helpers.scenarios import ddp

pytestmark = pytest.mark.slow

PATIENCE = 300

LEARNER = """
import sys, torch, helpers
learner = int(sys.argv[1])

def total(rank, world_size):
    value = torch.tensor(100 * learner + rank)
    torch.distributed.all_reduce(value)
    return value.item()

print("ready", flush=True)
sys.stdin.readline()
print([helpers.run_ranks(total, timeout=300) for _ in range(3)])
"""


def test_four_learners_run_ranks_at_once():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    learners = [subprocess.Popen([sys.executable, "-c", LEARNER, str(n)], **pipes) for n in range(4)]
    try:
        assert [learner.stdout.readline() for learner in learners] == ["ready\n"] * 4
        for learner in learners:
            print(file=learner.stdin, flush=True)
        for n, learner in enumerate(learners):
            assert learner.communicate(timeout=PATIENCE)[0] == f"{[[200 * n + 1] * 2] * 3}\n"
    finally:
        for learner in learners:
            learner.kill()
            learner.wait()


SET_UP = """
import time, torch
from torch.utils.checkpoint import checkpoint
from helpers import audit, kit, track_memory
from helpers.data import Cifar10, Split
from helpers.panels.backbone import training_panel

kit.prepare()

def measure(meanwhile=lambda: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    step = lambda: checkpoint(model, torch.ones(64, 32), use_reentrant=False).sum()
    with track_memory(model, device="cpu") as trace:
        meanwhile()
        step().backward()
    return trace.peak, model[0].weight.grad.sum().item(), audit(model, step).ok, torch.is_grad_enabled()

def pause(seconds):
    print("paused", flush=True)
    for _ in range(seconds * 50):
        time.sleep(0.02)

right = measure()
"""


class Kernel:
    """A real kernel, spoken to as JupyterLab would."""

    def __init__(self, folder):
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv = [
            sys.executable,
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
        ]
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def read(self, request, until=None):
        """What a request prints and raises, until it ends or prints `until`."""
        text = ""
        while until is None or until not in text:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == request:
                content = message["content"]
                text += content.get("text", "")
                if "ename" in content:
                    text += f"{content['ename']}: {content['evalue']}"
                if content.get("execution_state") == "idle":
                    assert until is None, text
                    break
        return text.strip()

    def start(self, code):
        return self.client.execute(code, stop_on_error=False)

    def run(self, code):
        return self.read(self.start(code))

    def send(self, widget, data, subshell=None):
        message = self.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def subshell(self):
        self.client.control_channel.send(self.client.session.msg("create_subshell_request", {}))
        return self.client.get_control_msg(timeout=PATIENCE)["content"]["subshell_id"]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        assert kernel.run(SET_UP + "print(right[0] > 0, right[2:])").endswith("True (True, True)")
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_a_cell_run_twice_gives_the_same(kernel):
    cell = "kit.prepare()\npanel = kit.checkpoint_panel()\ndisplay(panel)\nprint(panel, measure() == right)"
    first = kernel.run(cell)
    assert first.endswith(" True") and kernel.run(cell) == first


@pytest.mark.parametrize("thread", ["main", "subshell"])
def test_a_toggle_during_a_cell_waits_its_turn(kernel, thread):
    if (
        thread == "subshell"
        and kernel.run("import ipykernel; print(ipykernel.version_info[0] < 7)") == "True"
    ):
        pytest.skip("this ipykernel has no subshells")
    toggle = kernel.run(
        "panel, twin = kit.checkpoint_panel(), kit.checkpoint_panel()\n"
        "before, twin._inputs['input_requires_grad'].value = repr(twin), True\n"
        "display(panel)\n"
        "print(panel._inputs['input_requires_grad'].model_id)"
    )
    subshell = kernel.subshell() if thread == "subshell" else None
    cell = kernel.start("print(measure(lambda: pause(2)) == right, repr(panel) == before)")
    kernel.read(cell, until="paused")
    click = kernel.send(toggle, {"method": "update", "state": {"value": True}}, subshell)
    assert kernel.read(cell, until="True True").endswith("True True")
    assert kernel.read(click) == ""
    assert kernel.run("print(repr(panel) == repr(twin) != before)") == "True"


@pytest.mark.parametrize(
    "cell",
    [
        "measure(lambda: pause(300))",
        # Here the interrupt lands in the replay, in the middle of a backward pass.
        "x, calls = torch.ones(4, requires_grad=True), []\n"
        "def block(x):\n    calls.append(pause(300) if calls else None)\n    return x.sin()\n"
        "with track_memory():\n    checkpoint(block, x, use_reentrant=False).sum().backward()",
        "net = torch.nn.Linear(4, 4)\n"
        "audit(net, lambda: checkpoint(lambda x: pause(300) or net(x), net.bias, use_reentrant=True).sum())",
    ],
    ids=["probe", "replay", "audit"],
)
def test_results_are_right_after_an_interrupt(kernel, cell):
    request = kernel.start(cell)
    kernel.read(request, until="paused")
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.read(request)
    assert kernel.run("print(measure() == right)") == "True"


def test_interrupted_training_can_be_run_again(kernel):
    button = kernel.run(
        "images = Split(torch.randint(256, (256, 3, 32, 32), dtype=torch.uint8), torch.arange(256) % 10)\n"
        "panel = training_panel(Cifar10(images, images))\n"
        "display(panel)\n"
        "panel._inputs['steps'].index = 0\n"
        "panel._button.click()\n"
        "before = repr(panel)\n"
        "panel._inputs['steps'].index = 5\n"
        "print(panel._button.model_id)"
    )
    click = kernel.send(button, {"method": "custom", "content": {"event": "click"}})
    kernel.read(click)
    time.sleep(1)  # the kernel is idle now, and the run goes on beside it
    kernel.manager.interrupt_kernel()
    assert "Stopped after" in kernel.run("print(panel)")
    again = "import time\nwhile panel._working: time.sleep(0.01)\n"
    again += "panel._inputs['steps'].index = 0\npanel._button.click()\n"
    assert (
        kernel.run(again + "print('After 5' in before, repr(panel) == before, measure() == right)")
        == "True True True"
    )


def there_and_back(panel, toggles):
    """A seeded walk over the controls that retraces its steps, so that each lap leaves caches the same."""

    def set_to(widget, trait, value):
        setattr(widget, trait, value)
        assert panel._failure is None

    chance, way_back = random.Random(0), []
    for _ in range(toggles // 2):
        widget = chance.choice(list(panel._inputs.values()))
        trait, choices = (
            ("index", range(len(widget.options))) if widget.has_trait("options") else ("value", (False, True))
        )
        way_back.append((widget, trait, now := getattr(widget, trait)))
        set_to(widget, trait, chance.choice([choice for choice in choices if choice != now]))
    for step in reversed(way_back):
        set_to(*step)


def census():
    """What is alive in this process and its ranks."""
    gc.collect()
    me = psutil.Process()
    counts = Counter(threads=threading.active_count(), processes=len(me.children(recursive=True)))
    counts["open files"] = me.num_handles() if sys.platform == "win32" else me.num_fds()
    counts["ranks' bytes"] = sum(child.memory_info().rss for child in me.children(recursive=True))
    counts["Python blocks"] = sys.getallocatedblocks()
    storages = {}
    for thing in gc.get_objects():
        if type(thing) in (torch.Tensor, torch.nn.Parameter):
            storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
        counts["figures"] += issubclass(type(thing), Figure)
        counts["widgets"] += issubclass(type(thing), ipywidgets.Widget)
        counts["modules"] += issubclass(type(thing), torch.nn.Module)
    counts["tensor bytes"] = sum(storages.values())
    counts["bytes"] = me.memory_info().rss
    return counts


def leaks(panel, toggles):
    """What a second lap adds. Tensors and objects count exactly; allocators get some slack."""
    slack = {"Python blocks": 2000, "bytes": 64 * 2**20, "ranks' bytes": 32 * 2**20}
    there_and_back(panel, toggles // 2)
    before = census()
    there_and_back(panel, toggles // 2)
    return {kind: more for kind, more in (census() - before).items() if more > slack.get(kind, 0)}


def test_a_leaky_panel_would_be_noticed():
    kept = []

    def run(**_):
        kept.append((torch.ones(3), Figure(), ipywidgets.Label()))
        return View("Done.")

    found = leaks(Panel("Leaky", {"": [Toggle("on", "on")]}, run), toggles=4)
    assert (found["tensor bytes"], found["figures"]) == (24, 2) and found["widgets"] >= 2


@pytest.mark.parametrize(
    ("name", "toggles"),
    [
        ("checkpoint_panel", 200),
        ("ddp_panel", 200),
        ("gradnorm_panel", 60),
        ("accumulation_panel", 60),
        ("bert_panel", 60),
    ],
)
def test_toggles_leak_nothing(name, toggles):
    if name == "bert_panel":
        pytest.importorskip("transformers")
    try:
        assert leaks(getattr(kit, name)(), toggles) == {}
    finally:
        ddp.warm_ranks().close()
