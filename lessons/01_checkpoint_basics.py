# %% [markdown]
# # Lesson 1. The checkpoint that stops a model learning
#
# Someone wraps a ResNet backbone in `checkpoint(...)` to save memory. Memory falls and training runs, yet the
# finished model is worse. Someone else does the same to BERT, which becomes smaller, *faster* and worse.
# Both asked on the PyTorch forum, in what we will call the **backbone thread** and the **BERT thread**. Both
# show the signs of one bug.
#
# By the end you will be able to:
#
# - read a memory timeline, and predict what a checkpoint will save;
# - see in an autograd graph that part of a model has stopped learning, and say why;
# - freeze a stage without harming its neighbours;
# - name the side effects that a checkpoint runs twice.
#
# **Time:** about 50 minutes; Run All takes one or two. You need to have written a PyTorch training loop.
# Run the cells in order, and edit any of them: every figure is computed on your machine.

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
import warnings
from collections import OrderedDict

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchviz import make_dot

from helpers import audit, draw_graph, kit, load_cifar10, predict_memory, track_memory
from helpers.kit import MiB, gradients, has_gradient, same_gradients

device = kit.prepare()

# %% [markdown]
# ## 1. Where training memory goes
#
# Here is a chain of eight blocks, each with two convolutions, and a batch of 16 inputs. Memory depends
# only on shapes, so random numbers will do for pixels.

# %%
chain = kit.conv_chain(depth=8).to(device)
x = torch.randn(16, 3, 32, 32, device=device)

print("a block:   ", ", ".join(type(part).__name__ for part in chain[0]))
print(f"parameters: {sum(p.nbytes for p in chain.parameters()) / MiB:.2f} MiB")
print(f"batch:      {x.nbytes / MiB:.2f} MiB")

# %% [markdown]
# **Predict.** Training adds a gradient for each parameter, and Adam keeps two more numbers for each.
# Will one training step need about 1 MiB, 4 MiB or 30 MiB?
#
# `track_memory` records every allocation that PyTorch makes inside its block.

# %%
optimizer = torch.optim.Adam(chain.parameters())

with track_memory(chain, optimizer) as trace:
    chain(x).mean().backward()
    optimizer.step()

trace

# %% [markdown] tags=["answer"]
# Over 30 MiB, and the parameters are too thin a layer to see. The mountain is **activations**: the intermediate
# results of the forward pass. Autograd keeps them because backward needs them. To differentiate
# `y = w * x` with respect to `w`, you have to remember `x`. The grey fringe is **temporaries**: scratch space,
# and gradients on their way back. They put the peak just after backward begins to free the activations.

# %% [markdown]
# We can work out the height of the activations. Each block keeps four tensors, the results of its two
# convolutions and its two ReLUs, and each holds 16 inputs × 16 channels × 32 × 32 pixels × 4 bytes.

# %%
predicted = 8 * 4 * (16 * 16 * 32 * 32 * 4)
measured = max(trace.timeline()[1]["activations"])

print(f"predicted {predicted / MiB:.1f} MiB, measured {measured / MiB:.1f} MiB")
assert abs(measured - predicted) < 0.1 * predicted

# %% [markdown]
# The one tensor over is a GroupNorm's result, which lives only until its ReLU has run.
#
# ## 2. What a checkpoint does
#
# An **activation checkpoint** has nothing to do with saving a model to disk. It is a trade. For one
# **segment** of the model, it keeps the input and drops the activations. When backward gets to that
# segment, it runs the segment again to rebuild them. We call that second run the **replay**.
#
# One `print` is enough to see it happen. (`use_reentrant` is explained shortly.)

# %%
layer = nn.Linear(4, 4)


def segment(v):
    print("    the segment runs")
    return layer(v).tanh().square()


print("forward")
y = checkpoint(segment, torch.ones(2, 4), use_reentrant=False)
print("backward")
y.sum().backward()

# %% [markdown]
# ### Reading a graph
#
# As it computes, PyTorch records each operation in the **autograd graph**, and backward walks that graph
# from the loss to the parameters. The package torchviz draws it, with one call. (`kit.show_dot` only displays
# the result. With the program Graphviz installed, you can leave it out.)

# %%
block = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Sigmoid())
v = torch.ones(2, 4)

loss = checkpoint(block, v, use_reentrant=False).sum()
kit.show_dot(make_dot(loss, params=dict(block.named_parameters())))

# %% [markdown]
# Read it from the bottom up, as backward does. The green box is the loss, with its shape. Each grey box is one
# operation's backward: `Mm` is the matrix product, and `T` transposes the weight. `AccumulateGrad` writes the
# `.grad` of the blue box above it. **A parameter learns only if there is a path from the loss up to it.**
#
# But nothing here shows the checkpoint: the plain block has the same picture. And torchviz's `show_saved=True`
# would mislead you, since it reruns the segment and draws dropped tensors as kept. The course's `draw_graph`
# reruns nothing, and shows the difference.

# %%
plain = draw_graph(block(v).sum(), block, title="plain")
plain.beside(draw_graph(loss, block, title="checkpointed"))

# %% [markdown]
# The operations are the same. What differs is the tensors that they saved: kept on the left, dropped on the right.
# (PyTorch calls an operation's first input `self`, and its output `result`.)
#
# ### The trade, measured
#
# Back to the chain. `measure` runs one forward and backward pass, and returns the memory trace and the
# gradients. A saving means nothing unless the gradients stay the same, so we will always check both.


# %%
def measure(model, forward, inputs):
    model.zero_grad()
    with track_memory(model) as trace:
        forward(model, inputs).mean().backward()
    return trace, gradients(model)


def plainly(model, inputs):
    return model(inputs)


def block_by_block(model, x):
    for block in model:
        x = checkpoint(block, x, use_reentrant=False)
    return x


# %%
plain, right = measure(chain, plainly, x)
lean, found = measure(chain, block_by_block, x)

assert same_gradients(found, right) and lean.peak < plain.peak
kit.plot_memory({"plain": plain, "each block checkpointed": lean}, "What do checkpoints save?")

# %% [markdown]
# On the right, forward keeps one tensor for each block instead of four. Each green tooth in backward is
# one replay: a block's activations are rebuilt, used and freed before the next block's turn.
#
# ### How deep, and how many segments?
#
# **Predict.** If the chain doubles in depth, does the checkpointed peak double too? And what does
# running every block twice cost in time?

# %%
peaks, times = {"plain": {}, "checkpointed": {}}, {"plain": {}, "checkpointed": {}}
for depth in (1, 2, 4, 8, 16):
    deep = kit.conv_chain(depth).to(device)
    _, right = measure(deep, plainly, x)
    for name, forward in ("plain", plainly), ("checkpointed", block_by_block):
        trace, found = measure(deep, forward, x)
        assert same_gradients(found, right)
        peaks[name][depth] = trace.peak / MiB
        times[name][depth] = kit.milliseconds(lambda: forward(deep, x).mean().backward())

charts = {"peak memory (MiB)": peaks, "time of a step (ms)": times}
kit.plot_curves("How does the trade change with depth?", charts, x="blocks", from_zero=True)

# %% [markdown] tags=["answer"]
# Both peaks grow with depth, but at different rates: four tensors a block against one. With a single
# block there is nothing to gain. The price is one more forward pass: in theory a third more time, though
# the timings of so small a model are noisy.

# %% [markdown]
# A segment can hold several blocks. Long segments keep fewer inputs, but each replay rebuilds more at
# once. `checkpoint_sequential` cuts an `nn.Sequential` into equal segments, and checkpoints all but the last,
# which backward needs straight away. So one segment is just the plain model.

# %%
deep = kit.conv_chain(16).to(device)
_, right = measure(deep, plainly, x)
peaks, times = {}, {}
for segments in (1, 2, 4, 8, 16):

    def forward(model, x):
        return checkpoint_sequential(model, segments, x, use_reentrant=False)

    trace, found = measure(deep, forward, x)
    assert same_gradients(found, right)
    peaks[segments] = trace.peak / MiB
    times[segments] = kit.milliseconds(lambda: forward(deep, x).mean().backward())

print("peak (MiB) by segments:", {segments: round(peak) for segments, peak in peaks.items()})
charts = {"peak memory (MiB)": {"16 blocks": peaks}, "time of a step (ms)": {"16 blocks": times}}
kit.plot_curves("How many segments are best?", charts, x="segments", from_zero=True)

# %% [markdown]
# With $k$ segments, the peak is about $k$ kept inputs plus one segment's activations, here
# $k + 4 \cdot 16 / k$ tensors. That is least at $k = \sqrt{64} = 8$. More segments are not always better.
#
# ### What "reentrant" means
#
# PyTorch has two implementations of `checkpoint`. The older one, `use_reentrant=True`, is short enough to
# write ourselves. It turns the whole segment into a single `autograd.Function`: an operation whose backward
# you write yourself. `ctx` carries things from forward to backward, which returns one gradient for each
# argument. You call it with `.apply(segment, x)`.


# %%
class HandMadeCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, segment, x):
        ctx.segment = segment
        ctx.save_for_backward(x)
        return segment(x)  # autograd is off in here, so nothing is recorded or kept

    @staticmethod
    def backward(ctx, *output_gradients):
        x = ctx.saved_tensors[0].detach().requires_grad_()  # a copy with no history
        with torch.enable_grad():
            outputs = ctx.segment(x)  # the replay
        torch.autograd.backward(outputs, output_gradients)  # a backward inside backward
        return None, x.grad


# %% [markdown]
# Backward is already running when it calls backward again. It *re-enters* autograd, and that is all that
# **reentrant** means.
#
# Now look at what autograd is given: a function, which it cannot see into, and the tensor `x`. It never
# hears of the segment's parameters. And it records an operation only if one of its tensor arguments
# requires a gradient.
#
# **Predict.** Images do not require a gradient. What happens to a segment whose input is an image?

# %%
rows = {}
for needs_gradient in (True, False):
    v = torch.ones(2, 4, requires_grad=needs_gradient)
    rows[f"input requires grad: {needs_gradient}"] = {
        "hand-made": HandMadeCheckpoint.apply(layer, v).requires_grad,
        "`use_reentrant=False`": checkpoint(layer, v, use_reentrant=False).requires_grad,
    }
kit.table(rows, "Is the output of a trainable layer in the graph?")

# %% [markdown] tags=["answer"]
# That one `False` is the bug that this lesson is about. The newer implementation, `use_reentrant=False`,
# avoids it. It records the graph as usual, parameters and all, and only swaps each saved tensor for a
# note of how to rebuild it.

# %% [markdown]
# ## 3. The backbone that silently stops learning
#
# `PyramidNet` has the layout of the model in the backbone thread. A ResNet **backbone** makes four feature maps,
# a **neck** mixes them, and a **head** gives the answer. As in the thread, we checkpoint the backbone and
# the neck.


# %%
def broken(model, images):
    maps = checkpoint(model.backbone, images, use_reentrant=True)
    features = checkpoint(model.neck, *maps, use_reentrant=True)
    return model.head(features)


def fixed(model, images):
    maps = checkpoint(model.backbone, images, use_reentrant=False)
    features = checkpoint(model.neck, *maps, use_reentrant=False)
    return model.head(features)


# %% [markdown]
# **Predict.** After one backward pass through `broken`, which of the three parts have gradients?


# %%
def who_learns(forward, images):
    model = kit.PyramidNet().to(device)
    forward(model, images).mean().backward()
    return {name: has_gradient(part) for name, part in model.named_children()}


with kit.expect_warning("None of the inputs have requires_grad"):
    rows = {"broken": who_learns(broken, x), "fixed": who_learns(fixed, x)}
kit.table(rows, "Parameters with a gradient")

# %% [markdown] tags=["answer"]
# The backbone is lost, as we expected. So is the neck: its inputs are the backbone's outputs, which now
# need no gradient either. One broken checkpoint breaks the next.
#
# The only sign is that warning, and Python prints it once. A *healthy* checkpoint gives the same warning during
# validation, so it is easy to dismiss. Trust gradients, not warnings.

# %% [markdown]
# Here are the bug and its fix as torchviz draws them, on a model of two layers.

# %%
warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # we have seen it now
tiny = nn.Sequential(OrderedDict(backbone=nn.Linear(2, 2, bias=False), head=nn.Linear(2, 1, bias=False)))


def picture(image, use_reentrant):
    loss = tiny.head(checkpoint(tiny.backbone, image, use_reentrant=use_reentrant)).sum()
    return draw_graph(
        loss, tiny, names={"image": image}, style="torchviz", title=f"use_reentrant={use_reentrant}"
    )


left, right = picture(torch.ones(1, 2), True), picture(torch.ones(1, 2), False)
assert left.cut_off and not right.cut_off
left.beside(right)

# %% [markdown]
# The graph on the left looks healthy. torchviz draws only what backward reaches, so the bug is a blue box that is
# *not there*; `draw_graph` adds it at the side.
#
# Why is there no error? Because the head is outside the checkpoints, and keeps a small graph alive.
# Without it, backward would complain at once.

# %%
model = kit.PyramidNet().to(device)

with kit.expect_error("does not require grad"):
    maps = checkpoint(model.backbone, x, use_reentrant=True)
    maps[-1].sum().backward()

# %% [markdown]
# ### What it does to training
#
# Now for real images. If CIFAR-10 is not on your disk, the next cell downloads it (about 140 MB). With no
# network it makes a stand-in, and every figure says so.

# %%
data = load_cifar10()
test_images, test_labels = next(data.test.batches(1000, shuffle=False, device=device))
data


# %%
@torch.no_grad()
def accuracy(model, inputs, labels):
    answers = torch.cat([model(part).argmax(1) for part in inputs.split(100)])
    return 100 * (answers == labels).float().mean().item()


def train(forward, seed, test_every):
    torch.manual_seed(seed)
    model = kit.PyramidNet().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses, accuracies = [], {}
    for images, labels in data.train.batches(32, steps=200, seed=seed, device=device):
        optimizer.zero_grad()
        loss = cross_entropy(forward(model, images), labels)
        loss.backward()
        optimizer.step()  # skips, without a word, every parameter that has no gradient
        losses.append(loss.item())
        if len(losses) % test_every == 0:
            accuracies[len(losses)] = accuracy(model, test_images, test_labels)
    return losses, accuracies


# %% [markdown]
# **Predict.** Only the head of the broken model learns. Will its loss stay flat?

# %%
forwards = {"plain": plainly, "broken": broken, "fixed": fixed}
losses, accuracies = {}, {}
for name, forward in forwards.items():
    losses[name], accuracies[name] = train(forward, seed=0, test_every=40)

charts = {"training loss": losses, "test accuracy (%)": accuracies}
kit.plot_curves("Does the checkpointed model learn?", charts, data=data, smooth=20)

# %% [markdown] tags=["answer"]
# The fixed run lies on top of the plain one. The broken run is the dangerous kind of wrong: it *does*
# improve, because the head makes what it can of random features. Seen alone, it looks like a hard problem
# or a poor learning rate.

# %% [markdown]
# One seed could be luck, so here are two more. This is the slowest cell in the lesson.

# %%
scores = {"seed 0": {name: accuracies[name][200] for name in forwards}}
for seed in (1, 2):
    scores[f"seed {seed}"] = {name: train(f, seed, test_every=200)[1][200] for name, f in forwards.items()}

for score in scores.values():
    assert score["broken"] < score["plain"] and abs(score["fixed"] - score["plain"]) < 5
kit.table(scores, f"Test accuracy (%) after 200 steps, on {device.type.upper()}. Data: {data.label}")

# %% [markdown]
# (The stored outputs come from a JPEG-compressed copy of CIFAR-10, so your figures will differ a little.)
#
# ### Two cures that look alike
#
# The forum's answer was to call `requires_grad_()` on the
# image. It is tempting to call it on the checkpoint's *output* instead, since that is where
# `requires_grad` reads `False`.


# %%
def require_on_input(model, images):
    return broken(model, images.clone().requires_grad_())


def require_on_output(model, images):
    maps = checkpoint(model.backbone, images, use_reentrant=True)
    maps = [feature_map.requires_grad_() for feature_map in maps]
    return model.head(checkpoint(model.neck, *maps, use_reentrant=True))


kit.table({f.__name__: who_learns(f, x) for f in (require_on_input, require_on_output)}, "With a gradient")

# %% [markdown]
# On the input it works, at the cost of a gradient for the image that nobody wants. On the output it makes
# `requires_grad` read `True` and leaves the backbone just as cut off: it starts a new graph there, and
# restores no history.
#
# The first cure also shows the other way in which torchviz misleads. This backbone learns, yet torchviz draws no
# box for it: a reentrant checkpoint is one node, whatever it holds. (The image is orange, and tied to that node by a
# plain line, because the checkpoint has saved it.)

# %%
picture(torch.ones(1, 2, requires_grad=True), use_reentrant=True)

# %% [markdown]
# And if you leave `use_reentrant` out? Let us ask your version of PyTorch.

# %%
try:
    with kit.expect_warning("use_reentrant"):
        connected = checkpoint(layer, torch.ones(2, 4)).requires_grad
    print("The default is", "non-reentrant." if connected else "reentrant: the bug is the default.")
except (TypeError, ValueError):
    print("This version makes you choose.")

# %% [markdown]
# The warning may announce an exception that never came. Either way, **always write `use_reentrant=False`.**
#
# So `fixed` learns. Does it save memory?

# %%
model = kit.PyramidNet().to(device)
plain, right = measure(model, plainly, x)
whole, found = measure(model, fixed, x)

assert same_gradients(found, right)
print(f"fixed needs {whole.peak / plain.peak:.0%} of the plain peak")

# %% [markdown]
# ### Exercise 1: make it save memory
#
# It saves nothing: its one replay rebuilds the whole backbone at once. Write a
# forward pass that gives the same gradients in at most 70% of the plain peak. The stages are
# `model.backbone.stage1` to `stage4`; each takes the previous one's map, and the neck takes all four.


# %% tags=["exercise"]
def lean_forward(model, images):
    raise NotImplementedError


kit.check_lean_forward(lean_forward)

# %% [markdown] tags=["hint"]
# Loop over `model.backbone.children()`, as `block_by_block` loops over its blocks, and collect each
# stage's output in a list.


# %% tags=["solution"]
def lean_forward(model, images):
    maps, features = [], images
    for stage in model.backbone.children():
        features = checkpoint(stage, features, use_reentrant=False)
        maps.append(features)
    return model.head(model.neck(*maps))


kit.check_lean_forward(lean_forward)

# %% [markdown]
# ### At real size
#
# Here is a ResNet-50, as in the thread, with 64 images of 224 x 224 pixels on a GPU. This is a **prediction** (lesson 7),
# and a lower bound: convolutions take some workspace besides.


# %%
def resnet_step(segments):
    net, images = kit.resnet50().to("cuda"), torch.randn(64, 3, 224, 224, device="cuda")
    return net, lambda: checkpoint_sequential(net, segments, images, use_reentrant=False).mean(), None


ways = {"plain": lambda: resnet_step(1), "each block checkpointed": lambda: resnet_step(18)}
kit.plot_memory({name: predict_memory(way, "T4", 1) for name, way in ways.items()}, "What would a GPU save?")

# %% [markdown]
# ## 4. Frozen stages
#
# The backbone in the thread also had its first stage **frozen**: deliberately kept from learning. There are
# three ways to do that, and they do different things.
#
# **Predict.** We freeze the middle one of three layers. In which cases does the *first* layer still learn?

# %%
rows = {}
for method in ("flag", "no_grad", "detach"):
    first, middle, last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    h = first(torch.ones(2, 4))
    if method == "flag":
        middle.requires_grad_(False)
        h = middle(h)
    elif method == "no_grad":
        with torch.no_grad():
            h = middle(h)
    else:
        h = middle(h).detach()
    last(h).sum().backward()
    rows[method] = {"first": has_gradient(first), "middle": has_gradient(middle), "last": has_gradient(last)}
kit.table(rows, "Parameters with a gradient")

# %% [markdown] tags=["answer"]
# The **flag**, `requires_grad_(False)`, skips one layer's weights and lets the gradient pass through.
# `no_grad` and `detach` cut the graph, which also cuts off everything before them. Use the flag, unless
# all that comes before is frozen too.

# %% [markdown]
# ### Exercise 2: freeze a middle stage
#
# Write a forward pass in which `stage2` is frozen, every other part gets its full gradient, and the peak
# stays within 70% of the plain one.


# %% tags=["exercise"]
def frozen_forward(model, images):
    raise NotImplementedError


kit.check_frozen_forward(frozen_forward)

# %% [markdown] tags=["hint"]
# Start from exercise 1. Of the three ways to freeze, only one lets the gradient pass through to `stage1`.


# %% tags=["solution"]
def frozen_forward(model, images):
    model.backbone.stage2.requires_grad_(False)
    maps, features = [], images
    for stage in model.backbone.children():
        features = checkpoint(stage, features, use_reentrant=False)
        maps.append(features)
    return model.head(model.neck(*maps))


kit.check_frozen_forward(frozen_forward)

# %% [markdown]
# ### The `requires_grad` table
#
# The rest of this section clears up three puzzles from the thread. If you are short of time, go on to "Play".
#
# The thread's author printed `requires_grad` for the four feature maps, and got three different
# answers. Here is their backbone, with stage 1 under `no_grad`, and a twin that uses the
# flag.

# %%
by_no_grad, by_flag = kit.PyramidNet().to(device), kit.PyramidNet().to(device)
by_flag.backbone.stage1.requires_grad_(False)


def no_grad_backbone(images):
    stages = by_no_grad.backbone
    with torch.no_grad():
        map1 = stages.stage1(images)
    map2 = stages.stage2(map1)
    map3 = stages.stage3(map2)
    return map1, map2, map3, stages.stage4(map3)


# %%
rows = []
for mode in (True, False, None):
    for needs_gradient in (False, True):
        images = x.clone().requires_grad_(needs_gradient)
        row = {"call": "plain" if mode is None else f"`use_reentrant={mode}`"}
        row["image requires grad"] = needs_gradient
        for method, backbone in ("no_grad", no_grad_backbone), ("flag", by_flag.backbone):
            maps = backbone(images) if mode is None else checkpoint(backbone, images, use_reentrant=mode)
            row[f"frozen by {method}"] = " ".join("T" if m.requires_grad else "F" for m in maps)
        rows.append(row)
kit.table(rows, "requires_grad of the four maps (T: true, F: false)")

# %% [markdown]
# The thread's three printouts, F F F F, T T T T and F T T T, are all in the `no_grad` column.
# A reentrant checkpoint is one operation, so its outputs
# are all in the graph (T T T T) or all out of it (F F F F), whatever happens inside. The non-reentrant rows
# are the plain rows: F T T T is simply the truth about a frozen first stage.
#
# ### An old error, and its surviving relative
#
# Once the image required a gradient, the author got an error instead. Our hand-made checkpoint gets it
# too. Its replay asks backward to start from *every* output, and the first was made under `no_grad`.

# %%
x_with_grad = x.clone().requires_grad_()

with kit.expect_error("does not require grad"):
    maps = HandMadeCheckpoint.apply(no_grad_backbone, x_with_grad)
    by_no_grad.neck(*maps).sum().backward()

# %% [markdown]
# PyTorch's own reentrant checkpoint has since learned to skip such outputs, so the same code now works.
# But if the *whole* segment runs under `no_grad`, nothing is left after the skipping. (`torch.no_grad()(f)` is a
# version of `f` that runs under `no_grad`.)

# %%
maps = checkpoint(no_grad_backbone, x_with_grad, use_reentrant=True)
by_no_grad.neck(*maps).sum().backward()
print("with a gradient:", {name: has_gradient(s) for name, s in by_no_grad.backbone.named_children()})

with kit.expect_error("none of output has requires_grad"):
    frozen_stage = torch.no_grad()(by_no_grad.backbone.stage1)
    checkpoint(frozen_stage, x_with_grad, use_reentrant=True).sum().backward()

# %% [markdown]
# A segment under `no_grad` keeps no activations anyway, so there is no reason to checkpoint it.
#
# ### The advice that unfreezes the stage
#
# One reply suggested a way round the old error: remove the `no_grad`, and detach the first map after the
# checkpoint. The error does go away. Is stage 1 still frozen?

# %%
model = kit.PyramidNet().to(device)

map1, map2, map3, map4 = HandMadeCheckpoint.apply(model.backbone, x_with_grad)
model.head(model.neck(map1.detach(), map2, map3, map4)).sum().backward()

print("stage 1 parameters with a gradient:", has_gradient(model.backbone.stage1))

# %% [markdown]
# It is not. `detach` cut the path from the neck, but stage 2 was built from the original `map1`, and the
# gradient comes back that way. A stage that was meant to keep its pretrained weights now trains.

# %% [markdown]
# ### Play
#
# Each change below reruns one real training step, and compares its gradients with a plain model with the
# same stages frozen by flag. Things to try:
#
# 1. The panel starts broken. Find two different single clicks that fix it, and look at both in torchviz's style.
# 2. With `use_reentrant=False`, freeze stage 3 by `detach`. Why do stages 1 and 2 get *part* of their gradient?
# 3. Find settings that raise an error.

# %%
from helpers import kit  # so that this cell alone brings the panel back after a restart

kit.checkpoint_panel()

# %% [markdown]
# The next panel trains with the settings that you choose. Each click on **Train** adds a curve. Here only
# the stages are checkpointed, so the neck goes on learning. Would you notice the bug from its curve alone?

# %%
from helpers import kit, load_cifar10  # so that this cell alone brings the panel back after a restart

kit.training_panel(load_cifar10())

# %% [markdown]
# ## 5. The same bug in disguise
#
# A natural test is to print `requires_grad` of the checkpoint's output. `checkpoint_sequential` passes
# that test while it is broken.

# %%
rows = []
for segments in (1, 2, 3, 6):
    six = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    output = checkpoint_sequential(six, segments, torch.ones(2, 4), use_reentrant=True)
    output.sum().backward()
    learning = [number for number, part in enumerate(six, 1) if part.weight.grad is not None]
    rows.append({"segments": segments, "output requires grad": output.requires_grad, "learning": learning})
kit.table(rows, "Which of six layers learn?")

# %% [markdown]
# The last segment, which is never checkpointed, keeps the output in the
# graph and hides the loss of all the others. The test that works is to look, after backward, for
# trainable parameters whose `.grad` is `None`.
#
# ### "It changes in epoch 2"
#
# The backbone thread's last post was never answered. Its author saw the output of `checkpoint_sequential` require
# a gradient in epoch 1, but not in epoch 2. Calling `requires_grad_()` helped a later checkpoint but not
# that one. And during evaluation the flag read `True`.
#
# The post has no code, so **what follows is our best fit, not a known cause.** A checkpoint remembers nothing
# from one epoch to the next; something else must change. Suppose that validation freezes the backbone,
# and forgets to undo it.

# %%
six, neck = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), nn.Linear(4, 4)
rows = {}
for phase in ("epoch 1", "validation", "epoch 2"):
    if phase == "validation":
        six.requires_grad_(False)  # the suspect
    six.zero_grad()
    with torch.set_grad_enabled(phase != "validation"):
        features = checkpoint_sequential(six, 3, torch.ones(2, 4), use_reentrant=True)
        rows[phase] = {"(a) backbone output": features.requires_grad}
        output = checkpoint(neck, features.requires_grad_(), use_reentrant=True)
        rows[phase] |= {"(b) the same, after `requires_grad_()`": features.requires_grad}
        rows[phase] |= {"(c) next checkpoint": output.requires_grad}
    if phase != "validation":
        output.sum().backward()
        rows[phase]["backbone gradients"] = has_gradient(six)
kit.table(rows, "requires_grad through two epochs")

# %% [markdown]
# Column (a) turns `False` in epoch 2, with no error, while `requires_grad_()` keeps (c) `True`. During
# validation only (b) reads `True`, so the fit depends on where the author printed. Epoch 1 was already
# broken: only the last segment learned. The post also says that a plain `checkpoint` on the backbone gave `False`
# after the first epoch; ours would give it from the start.
#
# `use_reentrant=False` would not cure this one. Validate with `eval()` and `no_grad`, and freeze nothing.
# The course's `docs/scenarios.md` lists other causes that fit part of the story.
#
# ## 6. Faster, smaller and worse
#
# In the BERT thread, all of BERT went into one reentrant checkpoint. It needed a fraction of the memory
# and ran *faster*. That should worry you: a checkpoint adds work, so the same batch should take longer.
#
# Our `Encoder` is a small transformer `body` with a `head`. Like BERT, it takes integer word ids.

# %%
encoder = kit.Encoder().to(device)
ids, _ = kit.sentiment_batch(64, seed=0, device=device)


def whole_reentrant(model, ids):
    return model.head(checkpoint(model.body, ids, use_reentrant=True).mean(1))


def whole_non_reentrant(model, ids):
    return model.head(checkpoint(model.body, ids, use_reentrant=False).mean(1))


# %% [markdown]
# The task: even ids are kind words, odd ids are unkind, and the model must say which are in the majority.


# %%
def train_encoder(forward):
    torch.manual_seed(0)
    model = kit.Encoder().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in range(80):
        ids, labels = kit.sentiment_batch(32, seed=step, device=device)
        optimizer.zero_grad()
        cross_entropy(forward(model, ids), labels).backward()
        optimizer.step()
    return accuracy(model, *kit.sentiment_batch(500, seed=1000, device=device))


# %%
_, right = measure(encoder, plainly, ids)
rows, traces = {}, {}
versions = {"plain": plainly, "reentrant": whole_reentrant, "non-reentrant": whole_non_reentrant}
for name, forward in versions.items():
    traces[name], found = measure(encoder, forward, ids)
    rows[name] = {
        "body gradients": has_gradient(encoder.body),
        "same as plain": same_gradients(found, right),
        "peak (MiB)": traces[name].total_peak / MiB,
        "step (ms)": kit.milliseconds(lambda: forward(encoder, ids).sum().backward()),
        "accuracy (%)": train_encoder(forward),
    }
assert rows["non-reentrant"]["same as plain"] and not rows["reentrant"]["same as plain"]
kit.table(rows, f"One checkpoint around the whole body, on {device.type.upper()}")

# %% [markdown]
# One cause explains all three symptoms. Integers never require a gradient, so the body is cut off. It
# keeps no activations (smaller), has no backward pass (faster), and stays as it started (worse). The
# thread ends by discussing `requires_grad_()` on the input, but that cannot work on word ids.

# %%
with kit.expect_error("floating point"):
    ids.requires_grad_()

# %% [markdown]
# The non-reentrant version is correct and, like `fixed` before it, saves nothing. The timelines show why.

# %%
assert traces["non-reentrant"].peak > 0.9 * traces["plain"].peak
kit.plot_memory(traces, "What does one checkpoint around everything save?")

# %% [markdown]
# On the right, forward is lean, and then the replay builds the same mountain. **A checkpoint does not
# remove a segment's activations. It changes when they exist.** That helps only if something else would
# have been in memory at the same time, such as the other segments.
#
# ### Exercise 3: checkpoint the encoder properly
#
# Get the plain model's gradients in at most half of its memory. The body is `model.body.embedding`
# followed by each of `model.body.layers`; give the head the mean over dimension 1, the words.


# %% tags=["exercise"]
def encoder_forward(model, ids):
    raise NotImplementedError


kit.check_encoder_forward(encoder_forward)

# %% [markdown] tags=["hint"]
# The embedding keeps only the ids, so call it plainly. Then give each layer a checkpoint of its own.


# %% tags=["solution"]
def encoder_forward(model, ids):
    words = model.body.embedding(ids)
    for layer in model.body.layers:
        words = checkpoint(layer, words, use_reentrant=False)
    return model.head(words.mean(1))


kit.check_encoder_forward(encoder_forward)

# %% [markdown]
# ## 7. What `use_reentrant=False` does not cure
#
# In either mode, a replay really runs your code again, side effects included. PyTorch first rewinds its own
# random generator, so dropout drops the same units. It rewinds nothing else, not even Python's `random`. And a GPU
# has a generator of its own, which is rewound **only if a positional argument of the checkpoint is a tensor on that
# GPU**. So `checkpoint(block, x=x)` is right on the CPU, and silently gets dropout's gradients wrong on a GPU.
#
# BatchNorm has a side effect: each forward pass in training moves its running statistics, which are
# **buffers** (tensors that a module stores but does not learn). That is why this lesson's models use
# GroupNorm, which has none.
#
# **Predict.** After one checkpointed step, how many batches has BatchNorm counted?


# %%
def batchnorm_step(call):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    call(block, torch.randn(32, 4) + 5).sum().backward()
    return {
        "batches counted": block[1].num_batches_tracked.item(),
        "running mean (norm)": block[1].running_mean.norm().item(),
        "gradient (norm)": block[0].weight.grad.norm().item(),
    }


steps = {"plain": batchnorm_step(plainly)}
steps["checkpointed"] = batchnorm_step(lambda block, v: checkpoint(block, v, use_reentrant=False))
kit.table(steps, "One step through BatchNorm and dropout")

# %% [markdown] tags=["answer"]
# The gradient is right, so no gradient check would catch this. But the statistics that `eval()` will use
# have moved twice, as if BatchNorm's momentum were nearly doubled.

# %% [markdown]
# To fix it, give the replay spare copies of the buffers to write on. `context_fn` returns two context
# managers: one for the forward pass, and one for the replay.

# %%
from contextlib import nullcontext


class SpareBuffers:
    def __init__(self, module):
        self.module = module

    def __enter__(self):
        self.real = [
            (m, name, b) for m in self.module.modules() for name, b in m.named_buffers(recurse=False)
        ]
        for owner, name, buffer in self.real:
            setattr(owner, name, buffer.clone())

    def __exit__(self, *error):
        for owner, name, buffer in self.real:
            setattr(owner, name, buffer)


def careful_checkpoint(block, v):
    return checkpoint(block, v, use_reentrant=False, context_fn=lambda: (nullcontext(), SpareBuffers(block)))


# %%
steps["with spare buffers"] = batchnorm_step(careful_checkpoint)

assert steps["with spare buffers"] == steps["plain"]
kit.table(steps, "One step through BatchNorm and dropout")

# %% [markdown]
# One more thing that a replay needs is its input, unchanged. A segment that *starts* with an in-place
# operation overwrites the one tensor that the checkpoint kept. `checkpoint_sequential` can make such a
# cut without your noticing.

# %%
net = nn.Sequential(*(part for _ in range(3) for part in (nn.ReLU(inplace=True), nn.Linear(4, 4))))

with kit.expect_error("inplace operation"):
    checkpoint_sequential(net, 3, torch.randn(2, 4), use_reentrant=False).sum().backward()

# %% [markdown]
# Cut somewhere else, or use `inplace=False` there.
#
# The replay also needs to run the same code. A `lambda` written in a loop looks its variables up when it is
# *called*, and by backward the loop has moved on.

# %%
net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def lambda_in_a_loop(model, v):
    for part in model:
        v = checkpoint(lambda t: part(t).tanh(), v, use_reentrant=False)
    return v


def no_checkpoints(model, v):
    for part in model:
        v = part(v).tanh()
    return v


_, right = measure(net, no_checkpoints, torch.ones(2, 4))
_, found = measure(net, lambda_in_a_loop, torch.ones(2, 4))
print(f"no error, but the gradients are off by {kit.gradient_error(found, right):.0%}")

# %% [markdown]
# Every replay ran the last layer. Pass the module itself to `checkpoint`, as we have done all along.
#
# ## 8. Let a tool find it
#
# In your own model you will not know which of these to look for. `audit` runs a step with its checkpoints and
# without them, and explains any difference. Here it is on our broken backbone.

# %%
model = kit.PyramidNet().to(device)
audit(model, lambda: broken(model, x).mean())

# %% [markdown]
# ## What to remember
#
# | Symptom | Cause | Fix |
# |---|---|---|
# | The model trains, but worse; some `.grad` are `None` | A reentrant checkpoint's input needs no gradient | `use_reentrant=False` |
# | Checkpointing made the step *faster* | The same: part of backward is missing | `use_reentrant=False` |
# | The output requires grad, yet early layers do not learn | The same, hidden by `checkpoint_sequential`'s last segment | `use_reentrant=False` |
# | `none of output has requires_grad=True` | A reentrant segment runs wholly under `no_grad` | Do not checkpoint it |
# | Layers before a frozen one learn badly, or not at all | `no_grad` or `detach` cut the graph | Freeze with `requires_grad_(False)` |
# | A "frozen" stage changes | Only one of its output's paths was detached | Freeze with `requires_grad_(False)` |
# | Correct gradients, but no saving | One segment holds nearly everything | Checkpoint block by block |
# | BatchNorm counts two batches a step | The replay repeats side effects | Give the replay spare buffers |
# | `modified by an inplace operation` | A segment overwrites its own input | No in-place operation at its start |
# | Wrong gradients, no error | A `lambda` in a loop replays the last layer | Pass the module itself |
# | The same, with dropout on a GPU only | No positional argument is on that GPU | Pass the input by position |
