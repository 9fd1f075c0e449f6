"""Broken and healthy loops of many kinds. `# culprit` marks the line to blame."""

import linecache
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import GradNorm, watch

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Converting a tensor")
LOOPS = []


def expect(code=None, *words):
    def register(loop):
        LOOPS.append(pytest.param(loop, code, words, id=loop.__name__))
        return loop

    return register


healthy = expect()


class Setup:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.x = torch.randn(6, 4)
        self.batches = [torch.randn(6, 4) for _ in range(12)]

    def loss(self):
        return self.net(self.x).square().mean()

    def update(self, loss, **options):
        self.optimizer.zero_grad()
        loss.backward(**options)
        self.optimizer.step()

    def train(self, steps=10):
        for step in range(steps):
            output = self.net(self.x)
            loss = output.square().mean()
            self.update(loss)
            yield step, output, loss


@expect("graph-growth", "`losses`")
def list_of_losses(s):
    losses = []
    for _, _, loss in s.train(8):
        losses.append(loss)  # culprit


@expect("graph-growth", "`log['error']`")
def dict_of_metrics(s):
    log = defaultdict(list)
    for _, output, loss in s.train():
        log["loss"].append(loss.item())
        error = (output - s.x).abs().mean()
        log["error"].append(error)  # culprit


@expect("graph-growth", "`outputs`")
def outputs_by_step(s):
    outputs = {}
    for step, output, _ in s.train():
        outputs[f"step {step}"] = {"output": output}  # culprit


@expect("graph-growth", "`meter.total`")
def total_in_attribute(s):
    meter = SimpleNamespace(total=0)
    for _, _, loss in s.train():
        meter.total = meter.total + loss * 6  # culprit


@expect("graph-growth", "`total`")
def total_reset_each_epoch(s):
    for _ in range(3):
        total = 0
        for _, _, loss in s.train(8):
            total += loss  # culprit


@expect("graph-growth", "`mean`")
def moving_average(s):
    mean = torch.zeros(4)
    for _, output, _ in s.train():
        mean = 0.9 * mean + 0.1 * output.mean(0)  # culprit


@expect("graph-growth", "`mean`")
def moving_average_in_place(s):
    mean = torch.zeros(4)
    for _, output, _ in s.train():
        mean.mul_(0.9).add_(output.mean(0), alpha=0.1)  # culprit


@expect("graph-growth", "`table`")
def written_into_a_tensor(s):
    table = torch.zeros(10)
    for step, _, loss in s.train():
        table[step] = loss  # culprit


@expect("graph-growth", "`state`", "retains")
def retained_state(s):
    state = s.x
    for _ in range(10):
        state = s.net(state)  # culprit
        state.sum().backward(retain_graph=True)


@expect("graph-growth", "`kept`")
def starts_late(s):
    kept = deque()
    for step, _, loss in s.train(60):
        if step > 50:
            kept.append(loss)  # culprit


@expect("graph-growth", "Every 5 steps")
def now_and_then(s):
    kept = []
    for step, _, loss in s.train(40):
        if step % 5 == 0:
            kept.append(loss)  # culprit


@expect("graph-growth", "`outputs`", "no backward")
def validation_with_graphs(s):
    for _ in range(2):
        for _ in s.train(5):
            pass
        outputs = []
        for _ in range(6):
            outputs.append(s.net(s.x))  # culprit


@expect("graph-growth", "`total`", "no backward")
def validation_total(s):
    for _ in s.train():
        pass
    total = 0
    for _ in range(6):
        total += s.loss()  # culprit


@expect("graph-growth", "`losses`")
def no_optimizer_and_no_module_call(s):
    losses, parameters = [], list(s.net.parameters())
    for _ in range(10):
        loss = sum(parameter.square().sum() for parameter in parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter -= 0.1 * gradient
        losses.append(loss)  # culprit


@expect("memory-growth", "`arrays`", "96 B")
def arrays(s):
    arrays = []
    for _, output, _ in s.train(8):
        arrays.append(output.detach().cpu().numpy())  # culprit


@expect("memory-growth", "`kept`")
def joined(s):
    kept = torch.empty(0, 4)
    for _, output, _ in s.train():
        kept = torch.cat([kept, output.detach()])  # culprit


@expect("memory-growth", "`kept`")
def one_number_holds_a_whole_tensor(s):
    kept = []
    for _, output, _ in s.train():
        kept.append(output.detach()[0, 0])  # culprit


@expect("memory-growth", "`gradients`")
def backward_hook(s):
    gradients = []
    s.net[0].weight.register_hook(lambda gradient: gradients.append(gradient.clone()))  # culprit
    for _ in s.train():
        pass


@expect("memory-growth", "`snapshots`")
def snapshots(s):
    snapshots = []
    for _ in s.train(100):
        snapshots.append({name: value.clone() for name, value in s.net.state_dict().items()})  # culprit


@expect("memory-growth", "hook")
def hook_each_step(s):
    for _ in s.train():
        s.net[1].register_forward_hook(lambda *_: None)  # culprit


@expect("missing-gradient", "reentrant")
def reentrant(s):
    for _ in range(10):
        hidden = checkpoint(s.net[0], s.x, use_reentrant=True)  # culprit
        s.update(s.net[2](hidden).sum())


@expect("missing-gradient", "detach")
def detached(s):
    for _ in range(10):
        hidden = s.net[0](s.x)
        hidden.mean().item()
        hidden = hidden.detach()  # culprit
        s.update(s.net[2](hidden).sum())


@expect("missing-gradient", "no_grad")
def under_no_grad(s):
    for _ in range(10):
        with torch.no_grad():
            hidden = s.net[0](s.x)  # culprit
        s.update(s.net[2](hidden).sum())


@expect("missing-gradient", "argmax")
def hard_choice(s):
    for _ in range(10):
        scores = s.net[0](s.x)
        choice = scores.argmax(1)  # culprit
        s.update(s.net[2](torch.eye(8)[choice]).sum())


@expect("missing-gradient", "item")
def number(s):
    for _ in range(10):
        hidden = s.net[0](s.x)
        extra = s.net[2](hidden).sum()
        s.update(hidden.sum() + extra.item())  # culprit


@expect("missing-gradient", "never reaches")
def left_out(s):
    for _ in range(10):
        hidden = s.net[0](s.x)
        s.net[2](hidden).sum()  # culprit
        s.update(hidden.sum())


@expect("stale-graph", "`memory`", "next step")
def buffer_not_reset(s):
    memory = torch.empty(0, 4)
    for _ in range(10):
        memory = torch.cat([memory, s.net(s.x)])[-12:]  # culprit
        s.update(memory.square().mean())


@expect("stale-graph", "`features[0]`")
def list_not_reset(s):
    features = []
    for _ in range(10):
        features.append(s.net(s.x))  # culprit
        s.update(torch.cat(features).square().mean())


@expect("stale-graph", "`hidden`", "Two backward passes")
def two_losses(s):
    hidden = s.net[0](s.x).tanh()  # culprit
    first, second = hidden.square().sum(), s.net[2](hidden).square().sum()
    first.backward()
    second.backward()


@expect("stale-graph", "`fake`", "Two backward passes")
def generator_not_detached(s):
    fake = s.net[0](s.x)  # culprit
    s.net[2](fake).sum().backward()
    (-s.net[2](fake).sum()).backward()


@expect("stale-graph", "`2.weight`", "in place")
def update_between_passes(s):
    scores = s.net(s.x)
    scores.sum().backward(retain_graph=True)
    s.optimizer.step()  # culprit
    (-scores.sum()).backward()


@expect("stale-graph", "`hidden`", "TanhBackward")
def activation_overwritten(s):
    hidden = s.net[0](s.x).tanh()
    hidden += 1  # culprit
    s.update(s.net[2](hidden).sum())


@expect("stale-graph", "SigmoidBackward")
def activation_overwritten_by_module(s):
    hidden = s.net[0](s.x).sigmoid()
    hidden = nn.ReLU(inplace=True)(hidden)  # culprit
    s.update(s.net[2](hidden).sum())


@expect("stale-graph", "`state`", "next step")
def retained_state_meets_update(s):
    state = s.x
    for _ in range(10):
        state = s.net(state)  # culprit
        s.update(state.sum(), retain_graph=True)


@expect("memory-growth", "`kept`")
def predictions_for_sequences(s):
    kept = []
    for _ in s.train():
        with torch.no_grad():
            kept.append(s.net(torch.randn(2, 3, 4)))  # culprit


@expect("graph-growth", "`kept`")
def views_of_outputs(s):
    kept = []
    for _, output, _ in s.train():
        kept.append(output.view(-1))  # culprit


@expect("stale-graph", "`state`")
def view_carried_on(s):
    state = s.x[None]
    for _ in range(10):
        state = s.net(state[0]).unsqueeze(0)  # culprit
        s.update(state.sum())


@healthy
def batches_made_earlier(s):
    for batch in s.batches:
        s.update(s.net(batch.to("cpu").float().reshape(2, 3, 4)[:1].detach()).sum())


@healthy
def two_optimizers(s):
    first, second = (torch.optim.Adam(s.net[index].parameters()) for index in (0, 2))
    for _ in range(10):
        fake = s.net[0](s.x)
        for optimizer, inputs in (second, fake.detach()), (first, fake):
            optimizer.zero_grad()
            s.net[2](inputs).sum().backward()
            optimizer.step()


@expect("graph-growth", "`mean`")
def starts_late_in_a_long_pass(s):
    mean = 0
    for step in range(16):
        hidden = s.net(s.x)
        for layer in range(300):
            hidden = hidden.sin()
            if layer == 150 and step > 3:
                mean = mean * 0.9 + hidden.mean()  # culprit
        s.update(hidden.sum())


@healthy
def accumulation(s):
    for step in range(40):
        (s.loss() / 16).backward()
        if step % 16 == 15:
            s.optimizer.step()
            s.optimizer.zero_grad()


@healthy
def one_backward_for_a_window(s):
    losses = []
    for _ in range(105):
        losses.append(s.loss())
        if len(losses) == 10:
            s.update(sum(losses))
            losses = []


@healthy
def validation(s):
    for _ in range(8):
        for _ in s.train(3):
            pass
        with torch.no_grad():
            outputs = [s.net(s.x) for _ in range(10)]
        assert sum(s.loss().item() for _ in outputs)


@healthy
def deque_not_yet_full(s):
    outputs, losses = deque(maxlen=100), deque(maxlen=100)
    for _, output, loss in s.train(12):
        outputs.append(output.detach())
        losses.append(loss)


@healthy
def lists_that_level_off(s):
    ring, first, losses = [], [], []
    for _, output, loss in s.train(12):
        ring = [*ring[-7:], output.detach().clone()]
        losses = [*losses[-6:], loss]
        if len(first) < 8:
            first.append(output.detach() + 1)


@healthy
def large_replay_buffer(s):
    buffer = []
    for _, output, _ in s.train(120):
        buffer = [*buffer[-99:], output.detach()]


@healthy
def queue_in_one_tensor(s):
    queue = torch.empty(0, 4)
    for _, output, _ in s.train(14):
        queue = torch.cat([queue, output.detach()])[-42:]


@healthy
def cleared_each_epoch(s):
    for length in 8, 10, 12:
        outputs = []
        for _, output, _ in s.train(length):
            outputs.append(output.detach())


@healthy
def numbers(s):
    log = []
    for _, output, loss in s.train(20):
        log.append((loss.item(), loss.detach(), output.detach().mean(), output.tolist()))


@healthy
def batches_of_growing_size(s):
    for size in range(4, 20):
        s.update(s.net(torch.randn(size, 4)).sum())


@healthy
def frozen_and_rare(s):
    s.net[0].bias.requires_grad_(False)
    for step in range(12):
        s.update(s.loss() if step == 9 else s.net[0](s.x).sum())


@healthy
def truncated(s):
    state = s.x
    for _ in range(10):
        loss = 0
        for _ in range(7):
            state = s.net(state)
            loss = loss + state.sum()
        s.update(loss)
        state = state.detach()


@healthy
def mixed_precision_with_checkpoints(s):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(10):
        with torch.autocast("cpu"):
            hidden = checkpoint(s.net[:2], s.x, use_reentrant=False)
            loss = checkpoint(s.net[2], hidden, use_reentrant=True).float().sum()
        scaler.scale(loss).backward()
        scaler.step(s.optimizer)
        scaler.update()
        s.optimizer.zero_grad()


@healthy
def closure(s):
    optimizer = torch.optim.LBFGS(s.net.parameters(), lr=0.01, max_iter=4)

    def evaluate():
        optimizer.zero_grad()
        loss = s.loss()
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(evaluate)


@healthy
def hooks_that_go(s):
    for _ in range(10):
        with s.net[1].register_forward_hook(lambda *_: None):
            loss = s.loss()
        loss.register_hook(lambda gradient: gradient)
        s.update(loss)


@healthy
def balanced_tasks(s):
    balancer = GradNorm(s.net[0].parameters(), tasks=4, alpha=1)
    for _ in range(10):
        s.optimizer.zero_grad()
        balancer.backward(list(s.net(s.x).square().mean(0)))
        s.optimizer.step()


@pytest.mark.parametrize(("loop", "code", "words"), LOOPS)
def test_loop(loop, code, words):
    s = Setup()
    try:
        with watch(s.net) as report:
            loop(s)
    except RuntimeError:
        if code != "stale-graph":
            raise
    if code is None:
        assert report.ok, report
        return
    assert [finding.code for finding in report.findings] == [code], report
    finding = report.findings[0]
    assert "# culprit" in linecache.getline(finding.file, finding.line), report
    assert all(word in finding.message for word in words), report
