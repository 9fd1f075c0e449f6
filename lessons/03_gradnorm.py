# %% [markdown]
# # Lesson 3. GradNorm, and the graphs that will not go away
#
# Someone trains one network on several tasks, and uses **GradNorm** to balance them. The method needs each
# task's own gradient, so the code makes several backward passes, or **walks**, through one graph.
# `retain_graph=True` keeps the graph usable between them. Sooner or later the program runs out of memory, at
# any batch size. Is the flag to blame? The replies in the **GradNorm thread** on the PyTorch forum disagree,
# and we will settle it by measuring.
#
# By the end you will be able to:
#
# - write GradNorm, and run it in the memory of an ordinary step;
# - say what `retain_graph=True` costs in one step, and in a loop;
# - find a leak that a picture of the loss's graph cannot show;
# - get each task's gradient in several ways, and choose between them.
#
# **Time:** about 50 minutes; Run All takes about one. Sections 1 and 2 of lesson 1 are all that you need.

# %% tags=["setup"]
# @title Set-up: run this cell first. It installs the course on Colab, and nothing anywhere else.
def set_up(course):
    import importlib.util
    import subprocess
    import sys

    class SetUpError(Exception):
        def _render_traceback_(self):  # show the message alone
            return str(self).splitlines()

    if not importlib.util.find_spec("autograd_clinic"):
        if "google.colab" not in sys.modules:
            raise SetUpError("This kernel lacks the course. Use `python start.py` or `autograd-clinic lab`.")
        if not course:
            raise SetUpError("On Colab, use a notebook written by `autograd-clinic export colab FOLDER`.")
        print("Installing the course...", flush=True)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", course]
        if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SetUpError(f"{pip.stderr}\nCould not install the course from {course}")
        importlib.invalidate_caches()
    if problem := importlib.import_module("autograd_clinic.course.set_up").finish():
        raise SetUpError(problem)


set_up(course=None)  # fmt: skip

# %%
import gc

import torch
from torch import nn
from torch.autograd import grad
from torch.nn.functional import linear, mse_loss
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchviz import make_dot

from helpers import GradNorm, draw_graph, kit, track_memory, watch
from helpers.kit import MiB, gradients, same_gradients

device = kit.prepare()

# %% [markdown]
# ## 1. Why tasks need balancing
#
# This is the toy problem of the [GradNorm paper](https://arxiv.org/abs/1711.02257). Two tasks predict
# similar functions, but the targets of one are 100 times larger. The network has a **trunk**, then the **last
# shared layer**, whose weight we call $W$, and then one **head** for each task.
#
# `grad(loss, W)` returns a gradient instead of adding it to `.grad`, and walks back only as far as `W`. A
# gradient's **norm** is its length as a vector.
#
# **Predict.** If we simply add the two losses, how much say does the small task have in $W$?


# %%
def toy_model():
    torch.manual_seed(0)
    return kit.MultiTaskNet(tasks=2, depth=3, width=100, inputs=250, outputs=100).to(device)


def task_norms(losses, W):
    return torch.stack([grad(loss, W, retain_graph=True)[0].norm() for loss in losses])


toy, net = kit.ToyTasks(sigmas=(1, 100), device=device), toy_model()
small, large = task_norms(net.losses(*toy.batch(100, seed=0)), net.shared.weight)
print(f"norm of the gradient for W: small task {small:.2f}, large task {large:.2f}")

# %% [markdown] tags=["answer"]
# Very little: the sum of the two gradients is almost all the large task's.

# %% [markdown]
# GradNorm's answer is to train on
# $\sum_i w_i L_i$, where $L_i$ is task $i$'s loss, and to *learn* the **task weights** $w_i$. We call that sum
# the **total**. At each step:
#
# 1. Measure each task's weighted gradient norm at the shared layer: $G_i = w_i \, \lVert \partial L_i / \partial W \rVert$.
# 2. See which tasks lag: $r_i$ is $L_i$ over its initial value, divided by the mean of those ratios.
# 3. Move each $w_i$ so that $G_i$ nears a target, $\mathrm{mean}(G) \, r_i^\alpha$. A task that lags gets a
#    higher target, and $\alpha$ says how much higher.
# 4. Rescale the weights to sum to the number of tasks.
#
# Step 3 is gradient descent too, on a **balancing loss**: how far the $G_i$ are from their targets.


# %%
def balancing_loss(weights, norms, ratios, alpha=0.12):
    G = weights * norms
    target = G.mean() * (ratios / ratios.mean()) ** alpha
    return (G - target.detach()).abs().sum()


def update_weights(weights, optimizer, norms, ratios):
    optimizer.zero_grad()
    balancing_loss(weights, norms, ratios).backward()
    optimizer.step()
    with torch.no_grad():
        weights.clamp_(min=1e-4)  # a negative weight would make the model unlearn its task
        weights *= len(weights) / weights.sum()


# %% [markdown]
# Here is a training loop in the thread's order: the total's backward first, and then the norms. The model's
# loss uses `weights.detach()`. Otherwise `weights.grad` would receive the task losses themselves, which is why
# the code in the thread has to clear it.


# %%
def train(balanced, steps=1200):
    net, weights = toy_model(), nn.Parameter(torch.ones(2, device=device))
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    weight_optimizer = torch.optim.Adam([weights], lr=0.01)
    history, test = {}, toy.batch(1000, seed=steps)
    for step in range(steps):
        losses = net.losses(*toy.batch(100, seed=step))
        if step == 0:
            initial, initial_test = torch.stack(losses).detach(), torch.stack(net.losses(*test)).detach()
        if step % 25 == 0:
            history[step] = weights.tolist(), (torch.stack(net.losses(*test)) / initial_test).tolist()
        optimizer.zero_grad()
        (weights.detach() @ torch.stack(losses)).backward(retain_graph=True)
        if balanced:
            norms = task_norms(losses, net.shared.weight)
            update_weights(weights, weight_optimizer, norms, torch.stack(losses).detach() / initial)
        optimizer.step()
    return history


runs = {"equal weights": train(balanced=False), "GradNorm": train(balanced=True)}

# %%
history = runs["GradNorm"]
lines = {
    name: {s: w[i] for s, (w, _) in history.items()} for i, name in enumerate(["small task", "large task"])
}
kit.plot_curves("Which weights does GradNorm learn?", {"task weight": lines}, log=["task weight"])

# %% [markdown]
# The small task takes nearly all of the weight. The paper scores a run by each task's test loss over its
# initial value, summed, so that both tasks count alike.

# %%
parts = {"small task": lambda r: r[0], "large task": lambda r: r[1], "both, summed": sum}
charts = {
    label: {name: {step: part(r) for step, (_, r) in run.items()} for name, run in runs.items()}
    for label, part in parts.items()
}
scores = {name: list(curve.values())[-1] for name, curve in charts["both, summed"].items()}
assert scores["GradNorm"] < scores["equal weights"]
kit.plot_curves("Does balancing help? Test loss over its initial value", charts)

# %% [markdown]
# With equal weights the shared layers serve the large task, and the small one ends up *worse* than it started.
# With GradNorm both improve. The large task gives up a little, and the sum is lower. That is no guarantee: this
# is a short run, and the lead depends on its settings. Try the model's `lr` at `3e-3`, without the `assert`.
#
# ## 2. What `retain_graph` costs
#
# For the memory questions we take a deeper model with three tasks, and hold the weights at unequal values.
# First, the right answers: an ordinary weighted step, and each task's norm from a forward pass of its own.

# %%
torch.manual_seed(0)
model = kit.MultiTaskNet(tasks=3).to(device)
W, weights = model.shared.weight, torch.tensor([0.5, 1.7, 0.8], device=device)
x, targets = torch.randn(2048, 64, device=device), list(torch.randn(3, 2048, 1, device=device))

true_norms = torch.stack([grad(model.losses(x, targets)[task], W)[0].norm() for task in range(3)])
(weights @ torch.stack(model.losses(x, targets))).backward()
true_gradients = gradients(model)

# %% [markdown]
# Why does the code need `retain_graph` at all? Backward frees each operation's saved tensors as soon as it has
# used them, so a second walk finds them gone.

# %%
with kit.expect_error("a second time"):
    losses = model.losses(x, targets)
    (weights @ torch.stack(losses)).backward()
    grad(losses[0], W)

# %% [markdown]
# `retain_graph=True` skips that freeing. The tensors then live for as long as anything refers to the graph.
# We can walk for the total first, or for the norms first. Each of our methods returns the losses and the norms.
# It takes the trunk as an argument, so that section 6 can pass in a checkpointed one.


# %%
def forward(trunk):
    return model.head_losses(model.shared(trunk(x)), targets)


def plain(trunk):
    losses = forward(trunk)
    (weights @ torch.stack(losses)).backward()
    return losses, None


def total_first(trunk):  # as in the thread
    losses = forward(trunk)
    (weights @ torch.stack(losses)).backward(retain_graph=True)
    return losses, task_norms(losses, W)


def norms_first(trunk):
    losses = forward(trunk)
    norms = task_norms(losses, W)
    (weights @ torch.stack(losses)).backward()  # the last walk frees the graph
    return losses, norms


# %% [markdown]
# `measure` runs a method in a loop, and checks both the model's gradients and the norms.
#
# **Predict.** The thread's order retains the whole graph. Does one step need 10% more memory than a plain
# step, or twice as much?


# %%
def measure(method, steps=1, trunk=None):
    trunk = trunk or model.trunk
    model.zero_grad()
    with track_memory(model) as trace:
        for _ in range(steps):
            model.zero_grad()
            _losses, norms = method(trunk)  # as in any loop, the losses live until they are replaced
    assert same_gradients(gradients(model), true_gradients)
    assert norms is None or torch.allclose(norms, true_norms, rtol=1e-3)
    return trace


orders = {"plain": plain, "total first": total_first, "norms first": norms_first}
kit.plot_memory(
    {name: measure(method) for name, method in orders.items()}, "What does retaining cost in one step?"
)

# %% [markdown] tags=["answer"]
# Hardly anything. An ordinary step holds all of its activations at the end of forward anyway. As one reply
# says, the flag only delays their release. But look at the right-hand edge of the middle chart: the
# step is over, and the activations are still there.

# %% [markdown]
# **Predict.** What happens over four steps? Does the peak stay, double, or keep growing?

# %%
loops = {name: measure(method, steps=4) for name, method in orders.items()}

for name in "total first", "norms first":
    print(f"{name}: {loops[name].peak / loops['plain'].peak:.2f} times the plain peak")
assert loops["total first"].peak > 1.5 * loops["norms first"].peak
kit.plot_memory(loops, "What does retaining cost in a loop?")

# %% [markdown] tags=["answer"]
# It nearly doubles, and then stays. Python evaluates the right of `losses = ...` before it lets go of the old
# value, so the old graph is alive while the new one is built.
#
# `norms_first` uses `retain_graph=True` too, and pays next to nothing. **What matters is that the last
# backward of a step frees the graph.**

# %% [markdown]
# ## 3. The real leak
#
# Doubling would run out of memory on the second step. The thread's program could last thousands of steps, so
# most likely something was growing. We do not have that program, but one innocent line is enough: a log of the
# losses.
#
# **Predict.** Which of these three loops grows?


# %%
def logging_loop(method, keep, steps=8):
    log = []
    gc.collect()  # or Python may pause to do it in the middle of the chart
    with track_memory(model) as trace:
        for _ in range(steps):
            model.zero_grad()
            losses, _ = method(model.trunk)
            log.append(keep(sum(losses)))
    assert same_gradients(gradients(model), true_gradients)
    return trace


logs = {
    "retained, log the tensor": logging_loop(total_first, lambda loss: loss),
    "retained, log .item()": logging_loop(total_first, lambda loss: loss.item()),
    "freed, log the tensor": logging_loop(norms_first, lambda loss: loss),
}
leaking, *flat = logs.values()
assert all(leaking.peak > 3 * trace.peak for trace in flat)
kit.plot_memory(logs, "Which loop leaks?")

# %% [markdown] tags=["answer"]
# It takes both mistakes. A loss is one number, but it refers to its graph, and a retained graph holds every
# activation. Log one in each step, and each step leaves a whole graph in memory. Log one in each thousand, and
# the crash comes much later.
#
# So each side in the thread has part of it. The suggestion to look for a missing `detach` is the right lead.
# But the flag is not innocent: without it the same log keeps only the graph's empty nodes. They do pile up, but
# they are small and are not tensors, so the peaks on the right stay level. Nor does the flag alone make memory
# grow.

# %% [markdown]
# GradNorm has one more place for this mistake: the initial losses, which it keeps for the whole run.

# %%
rows = {}
for name, keep in {"detached": torch.Tensor.detach, "not detached": lambda v: v}.items():
    for steps in (3, 6):
        with track_memory(model) as trace:
            for step in range(steps):
                model.zero_grad()
                losses, _ = total_first(model.trunk)
                if step == 0:
                    initial = keep(torch.stack(losses))
        assert same_gradients(gradients(model), true_gradients)
        rows.setdefault(f"initial losses {name}", {})[f"{steps} steps"] = trace.total_peak / MiB
        del losses, initial
kit.table(rows, f"Peak memory on {device.type.upper()} (MiB)")

# %% [markdown]
# That is one more graph, but always the same one. It cannot explain a late crash.
#
# ### Why torchviz did not show it
#
# The asker was advised to see whether the graph grows, with torchviz, a package that draws autograd graphs. It
# did not grow. Here we count the operations that torchviz draws, while a list and a running sum both leak.


# %%
def operations(tensor):
    return make_dot(tensor).source.count("Backward")


log, running, rows = [], 0, {}
for step in range(1, 5):
    log.append(sum(total_first(model.trunk)[0]))
    running = running + log[-1]
    rows[f"step {step}"] = {"the latest loss": operations(log[-1]), "the running sum": operations(running)}
del log, running
assert len({row["the latest loss"] for row in rows.values()}) == 1
kit.table(rows, "How many operations does torchviz draw?")

# %% [markdown]
# A drawing starts from one tensor, and shows only that tensor's history. Earlier steps are no part of the
# latest loss's history. Here is the same thing with a one-layer model, after three steps.

# %%
layer, running, detached = nn.Linear(4, 1, bias=False), 0, 0
for _ in range(3):
    loss = layer(torch.ones(2, 4)).mean()
    running, detached = running + loss, detached + loss.detach()

draw_graph(loss, layer, style="torchviz", title="the latest loss").beside(
    draw_graph(running, layer, style="torchviz", title="the bug: a sum of losses"),
    draw_graph(detached, style="torchviz", title="the fix: a sum of detached losses"),
)

# %% [markdown]
# The sum has a branch for each step; detached, it has no graph at all. So you have to draw the tensor that is
# *kept*, and with a list there is no single tensor that grows. It is surer to measure bytes. The trace of the leaking loop knows what was alive at its peak.

# %%
rows = [{"MiB": h.size / MiB, "kind": h.category, "module": h.module} for h in leaking.at_peak[:3]]
kit.table(rows, f"The largest holdings after eight steps, on {device.type.upper()}")

# %% [markdown]
# Each layer holds eight steps' activations, where it should hold one step's.
#
# The asker also drew the task weights, and got a single box. The reply to that is right. A parameter is a
# **leaf**: nothing computed it, so it has no history. Draw a loss that uses it.

# %%
learnable = nn.Parameter(torch.ones(3))
loss = balancing_loss(learnable, norms=torch.tensor([1.0, 2.0, 3.0]), ratios=torch.ones(3))

names = {"weights": learnable}
draw_graph(learnable, names=names, title="the weights").beside(
    draw_graph(loss, names=names, title="the balancing loss")
)

# %% [markdown]
# ### Exercise 1: a step that is safe to log
#
# Add the weighted total's gradient to whatever `.grad` holds, and return two things for the log: the values of the losses,
# and the unweighted norms. The check keeps all that you return, and wants a plain step's memory in a loop.


# %% tags=["exercise"]
def logged_step(losses, weights, W):
    raise NotImplementedError


kit.check_logged_step(logged_step)

# %% [markdown] tags=["hint"]
# There are two mistakes to avoid. Which walk through the graph must come last? And what does a loss refer to?


# %% tags=["solution"]
def logged_step(losses, weights, W):
    norms = task_norms(losses, W)
    values = torch.stack(losses)
    (weights @ values).backward()
    return values.detach(), norms


kit.check_logged_step(logged_step)

# %% [markdown]
# ## 4. The subtraction trick
#
# One reply offers a neat shortcut for two tasks. Take the first task's gradient with `grad`, and run the
# total's backward, which frees the graph. `W.grad` now holds the sum, so subtract to get the second task's.
#
# **Predict.** The shortcut is exact while both task weights are 1. Which of $G_1$ and $G_2$ goes wrong once
# they move?


# %%
def posted_trick(w):
    model.zero_grad()
    first, second, _ = model.losses(x, targets)
    (g,) = grad(first, W, retain_graph=True)
    (w[0] * first + w[1] * second).backward()
    return torch.stack([g.norm(), (W.grad - g).norm()])


rows = {}
for w in (1.0, 1.0), (0.5, 1.5), (1.5, 0.5):
    found, true = posted_trick(w).tolist(), [w[i] * true_norms[i].item() for i in (0, 1)]
    rows[f"w = {w}"] = {"G₁ found": found[0], "G₁ true": true[0], "G₂ found": found[1], "G₂ true": true[1]}
kit.table(rows, "The trick as posted")

# %% [markdown] tags=["answer"]
# Both. With $g_i$ for task $i$'s own gradient, `W.grad` holds $w_1 g_1 + w_2 g_2$. The trick subtracts $g_1$ where it
# should subtract $w_1 g_1$, and it leaves the weight out of $G_1$ too. Both slips vanish while the weights are
# 1, which is how they start, so a quick test passes.

# %% [markdown]
# The reply leaves the weights' update to the reader, and there is a trap in that. These norms have no history,
# so a balancing loss made from them alone has no path to the weights. That is why ours computes
# `weights * norms`.

# %%
with kit.expect_error("does not require grad"):
    G = posted_trick((1.0, 1.0))
    (G - G.mean()).abs().sum().backward()

# %% [markdown]
# The idea itself is sound, and goes further than its author expected. For $N$ tasks, take all gradients but
# the last, and then
#
# $$g_N = \Big(\texttt{W.grad} - \sum_{i<N} w_i g_i\Big) / w_N.$$


# %%
def subtraction(trunk):
    losses = forward(trunk)
    g = [grad(loss, W, retain_graph=True)[0] for loss in losses[:-1]]
    (weights @ torch.stack(losses)).backward()
    g.append((W.grad - sum(weights[i] * g[i] for i in range(len(g)))) / weights[-1])
    return losses, torch.stack([each.norm() for each in g])


peak = measure(subtraction, steps=2).peak
print(f"all three norms are right; the peak is {peak / loops['norms first'].peak:.0%} of norms_first's")

# %% [markdown]
# It saves one short walk, and no memory beyond what the order saves. It is fragile, too: it needs `W.grad` to
# hold this step's gradient and nothing else. The reply reads it after `optimizer.step()`. Is that safe?

# %%
rows = {}
for name, make in {
    "Adam": torch.optim.Adam,
    "SGD with momentum": lambda p: torch.optim.SGD(p, momentum=0.9),
    "Nesterov SGD, `foreach=True`": lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True, foreach=True),
}.items():
    p = nn.Parameter(torch.ones(()))
    p.backward()
    make([p]).step()
    rows[name] = {"`.grad` after the step": p.grad.item()}
kit.table(rows, "A gradient of 1")

# %% [markdown]
# Usually, but optimizers work in place, and one of these uses `.grad` as scratch space. Take all norms before
# the step.
#
# ### Exercise 2: subtract when `.grad` is not empty
#
# When gradients are accumulated over several batches, `W.grad` may already hold something. Make the trick work
# in both cases, for any number of tasks. Add the weighted total's gradient to `.grad`, and return the
# unweighted norms. Call `backward` once, and take one gradient fewer with `grad` than there are tasks.


# %% tags=["exercise"]
def subtracted_norms(losses, weights, W):
    raise NotImplementedError


kit.check_subtracted_norms(subtracted_norms)

# %% [markdown] tags=["hint"]
# Note what `W.grad` holds before backward. It may be `None`, and if not, backward will add to it in place.


# %% tags=["solution"]
def subtracted_norms(losses, weights, W):
    g = [grad(loss, W, retain_graph=True)[0] for loss in losses[:-1]]
    before = 0 if W.grad is None else W.grad.clone()
    (weights @ torch.stack(losses)).backward()
    known = sum(weights[i] * g[i] for i in range(len(g)))
    g.append((W.grad - before - known) / weights[-1])
    return torch.stack([each.norm() for each in g])


kit.check_subtracted_norms(subtracted_norms)

# %% [markdown]
# ## 5. The asker's two other ideas
#
# The question proposed two ways to avoid `retain_graph`, and nobody took them up. The first is to give each
# task a **copy of $W$**. A copy made afterwards is no use, since it took no part in the loss.

# %%
with kit.expect_error("not have been used in the graph"):
    grad(model.losses(x, targets)[0], W.clone())

# %% [markdown]
# But let each task *use* its copy, and one backward pass leaves each task's gradient in a place of its own.
# `clone` passes them on to `W`, where they add up as usual. (`retain_grad` asks for the `.grad` of a tensor that
# is not a leaf. It has nothing to do with `retain_graph`.)


# %%
def copies(trunk):
    hidden, clones, losses = trunk(x), [W.clone() for _ in weights], []
    for clone, head, target in zip(clones, model.heads, targets, strict=True):
        clone.retain_grad()
        losses.append(mse_loss(head(linear(hidden, clone, model.shared.bias).relu()), target))
    (weights @ torch.stack(losses)).backward()
    return losses, torch.stack([clone.grad.norm() for clone in clones]) / weights


peak = measure(copies, steps=2).peak
print(f"right, with no retain_graph; the peak is {peak / loops['norms first'].peak:.0%} of norms_first's")

# %% [markdown]
# So the asker's idea works, and there is a way round the flag after all. It just does not pay, because the shared
# layer's output now exists once for each task.
#
# The second idea is a **vector of losses**. `losses.backward(v)` differentiates `v @ losses`, so a one-hot `v`
# such as `[1, 0, 0]` picks one task. `is_grads_batched` takes all such vectors in a single call.


# %%
def one_hot(trunk):
    losses, norms = torch.stack(forward(trunk)), []
    for v in torch.eye(3, device=device):
        losses.backward(v, retain_graph=True)
        norms.append(W.grad.norm())
        model.zero_grad()
    losses.backward(weights)
    return losses, torch.stack(norms)


def one_hot_batched(trunk):
    losses = torch.stack(forward(trunk))
    (g,) = grad(losses, W, torch.eye(3, device=device), retain_graph=True, is_grads_batched=True)
    losses.backward(weights)
    return losses, g.flatten(1).norm(dim=1)


# %% [markdown]
# **Predict.** How often does backward get all the way to the trunk's first layer? A hook can count.

# %%
rows = {}
for name, method in {
    "norms first": norms_first,
    "one-hot": one_hot,
    "one-hot, batched": one_hot_batched,
}.items():
    visits = []
    with model.trunk[0][0].bias.register_hook(lambda _: visits.append(1)):
        peak = measure(method).total_peak
    rows[name] = {"walks through the trunk": len(visits), "peak (MiB)": peak / MiB}
kit.table(rows, f"One step on {device.type.upper()}")

# %% [markdown] tags=["answer"]
# Both one-hot methods are correct, and both still retain the graph. The loop pays in time, with a full walk for
# each task and one for the total. The batched call pays in memory, since every gradient on its way to `W` is
# three times as large.

# %% [markdown]
# ## 6. All methods, with and without checkpoints
#
# No method has gone *below* a plain step, since each needs the trunk's activations. Lowering those is a job
# for checkpoints.
#
# **Predict.** Will checkpoints remove the cost of the thread's order?


# %%
def checkpointed_trunk(x):
    return checkpoint_sequential(model.trunk, 4, x, use_reentrant=False)


methods = orders | {
    "subtraction": subtraction,
    "copies": copies,
    "one-hot": one_hot,
    "one-hot, batched": one_hot_batched,
}
peaks, times = {}, {}
for label, trunk in {"no checkpoints": model.trunk, "trunk checkpointed": checkpointed_trunk}.items():
    peaks[label] = {name: measure(method, 2, trunk).total_peak / MiB for name, method in methods.items()}
    times[label] = {name: kit.milliseconds(lambda: method(trunk)) for name, method in methods.items()}

assert peaks["trunk checkpointed"]["norms first"] < peaks["no checkpoints"]["plain"]
kit.plot_bars(
    "What does each method cost?", {"peak memory in a loop (MiB)": peaks, "time of a step (ms)": times}
)

# %% [markdown] tags=["answer"]
# No: checkpoints shrink every bar on the left, but the thread's order still holds two graphs. Norms first costs
# about the memory of a plain step, with checkpoints or without, and it is also the simplest.

# %% [markdown]
# Two cautions. `grad` cannot see inside a reentrant checkpoint, or pass through one, so use
# `use_reentrant=False`.

# %%
with kit.expect_error("not have been used in the graph"):  # W is inside the checkpoint
    grad(checkpoint(model.shared, model.trunk(x), use_reentrant=True).sum(), W)

with kit.expect_error("incompatible with"):  # the checkpoint lies between W and the loss
    grad(checkpoint(model.heads[0], model.shared(model.trunk(x)), use_reentrant=True).sum(), W)

# %% [markdown]
# And keep the last shared layer outside the checkpoints, or every `grad` call replays its segment.
#
# ### Exercise 3: GradNorm in less memory than plain training
#
# Add the weighted total's gradient to `.grad` and return the unweighted norms, in at most 70% of a plain step's
# memory. No layer of the trunk may run more than twice. `model.head_losses(output, targets)` turns the shared
# layer's output into the losses.


# %% tags=["exercise"]
def lean_norms(model, x, targets, weights):
    raise NotImplementedError


kit.check_lean_norms(lean_norms)

# %% [markdown] tags=["hint"]
# Cut `model.trunk` into a few segments (not every number is good enough), and call `model.shared` plainly. Then take the norms first.


# %% tags=["solution"]
def lean_norms(model, x, targets, weights):
    hidden = checkpoint_sequential(model.trunk, 4, x, use_reentrant=False)
    losses = model.head_losses(model.shared(hidden), targets)
    norms = task_norms(losses, model.shared.weight)
    (weights @ torch.stack(losses)).backward()
    return norms


kit.check_lean_norms(lean_norms)

# %% [markdown]
# ### Play
#
# The panel runs three steps of a model that is partly trained. It starts with the leak. Stop the growth, then
# the doubling, and then find the setting with the lowest peak. `alpha` changes only the targets: watch
# the task whose loss has fallen least (the largest L / L₀).

# %%
from helpers import kit  # so that this cell alone brings the panel back after a restart

kit.gradnorm_panel()

# %% [markdown]
# ## 7. For your own training
#
# `helpers.GradNorm` is section 1's algorithm with the norms taken first. Its `backward(losses)` replaces
# `loss.backward()`. Here it runs beside our own `update_weights`, which sees the same losses.

# %%
net = toy_model()
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
balancer = GradNorm(net.shared.weight, tasks=2, alpha=0.12, lr=0.01)
ours = nn.Parameter(torch.ones(2, device=device))
our_optimizer = torch.optim.Adam([ours], lr=0.01)
initial = torch.stack(net.losses(*toy.batch(100, seed=0))).detach()

for step in range(30):
    optimizer.zero_grad()
    losses = net.losses(*toy.batch(100, seed=step))
    norms = task_norms(losses, net.shared.weight)
    update_weights(ours, our_optimizer, norms, torch.stack(losses).detach() / initial)
    balancer.backward(losses)
    optimizer.step()

assert torch.allclose(balancer.weights, ours, atol=1e-3)
print("by hand: ", [round(w, 3) for w in ours.tolist()])
print("GradNorm:", [round(w, 3) for w in balancer.weights.tolist()])

# %% [markdown]
# It also handles mixed precision, accumulation, several processes and saving; see `docs/gradnorm.md`.
#
# ## 8. Let a tool find it
#
# `watch` goes around a training loop, and reports what piles up from step to step, and which variable holds it.
# Here it is on the leak of section 3.

# %%
logged = []
with watch(model) as report:
    for _ in range(12):
        model.zero_grad()
        logged.append(sum(total_first(model.trunk)[0]))
logged.clear()
report

# %% [markdown]
# ## What to remember
#
# | Symptom | Cause | Fix |
# |---|---|---|
# | One task hardly learns | Another task's gradient is far larger | Learn the task weights |
# | `backward through the graph a second time` | An earlier walk freed the graph | Retain it in every walk but the last |
# | The peak doubles on the second step | The last backward retains the graph | Take the norms first |
# | Memory grows step after step | A kept loss holds a retained graph | Keep `.item()` or `.detach()` |
# | Memory grows, but the drawn graph does not | Old graphs are not in the latest loss's history | Measure bytes, or draw what you keep |
# | A parameter is drawn as one box | A leaf has no history | Draw a loss that uses it |
# | Subtracted norms go wrong as training goes on | `.grad` is a *weighted* sum | Subtract $w_i g_i$, and divide by $w_N$ |
# | The balancing loss `does not require grad` | The norms have no link to the weights | Use `weights * norms` |
# | `appears to not have been used in the graph` | A copy made too late, or `W` in a reentrant checkpoint | Copy before use; `use_reentrant=False` |
# | A checkpoint is `incompatible with .grad()` | A reentrant one lies between `W` and the loss | `use_reentrant=False` |
