# %% [markdown]
# # Lesson 2. Checkpoints meet DistributedDataParallel
#
# Someone trains an object tracker on video, with a checkpoint around each frame. On one GPU it works. On
# several, PyTorch stops and reports that a hundred parameters got no gradient, though on one GPU they all get one.
# In the forum's **DDP thread** the asker finds a way round it, stays puzzled about why it works, and then posts
# a second error that nobody answers. We will explain both.
#
# By the end you will be able to:
#
# - say what DDP waits for during backward, and read its two best-known errors;
# - put a checkpoint where DDP can live with it;
# - tell when `find_unused_parameters` and `static_graph` help, and when they hide a bug;
# - keep a replay from reading state that has since changed.
#
# **Time:** about 50 minutes; Run All takes one or two. It builds on lesson 1. You need no GPU: every
# experiment starts real processes on your machine.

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
from contextlib import redirect_stderr
from functools import partial
from io import StringIO

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import layer_norm, mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from helpers import audit, draw_graph, kit, run_ranks, track_memory
from helpers.kit import MiB, gradient_error, gradients, same_gradients

device = kit.prepare()

# %% [markdown]
# ## 1. What the reducer waits for
#
# **DistributedDataParallel** (DDP) trains one copy of the model in each of several processes, called
# **ranks**. Each rank takes different data. They stay in step through an **all-reduce**: every rank puts in a
# tensor, and every rank gets back the sum. DDP does that to the gradients, and divides by the number of ranks,
# the **world size**.
#
# `run_ranks` starts two ranks, runs a function in each, and returns both results. `gloo` is the library
# that connects ranks on CPUs. The first call takes a few seconds.


# %%
def add_up(rank, world_size):
    value = torch.tensor(10.0 * (rank + 1))
    dist.all_reduce(value)
    return value.item()


run_ranks(add_up, backend="gloo")

# %% [markdown]
# Our `Tracker` follows a moving point through a **clip** of frames. This is its `forward`:
#
# ```python
# def forward(self, frame, previous):
#     x = self.stem(frame)
#     if previous is not None:
#         x = x + self.recall(previous)
#     return self.head(self.block(x))
# ```
#
# As in the thread, the model is called once for each frame, and is given its own previous output. The first
# frame has none, so **frame 1 does not use `recall`**. There is one backward for the whole clip.


# %%
def clip_loss(call, clip):
    loss, guess = 0, None
    for frame, position in zip(*clip, strict=True):
        guess = call(frame, guess)
        loss = loss + mse_loss(guess, position)
    return loss


tracker = kit.Tracker()
draw_graph(clip_loss(tracker, kit.tracker_clip(rank=0, frames=1)), tracker, title="a clip of one frame")

# %% [markdown]
# DDP makes one promise: after backward, every rank holds the gradient of the *mean* of all ranks' losses.
# One process can compute that too, and we will compare every experiment with it.


# %%
def one_process(step, frames):
    torch.manual_seed(0)
    model = kit.Tracker()
    losses = [clip_loss(model, kit.tracker_clip(rank, step, frames=frames)) for rank in (0, 1)]
    (sum(losses) / 2).backward()
    return gradients(model)


# %% [markdown]
# Here is the experiment. `DDP(model)` returns the **wrapper**: a module that you call in place of the model,
# and that holds it as `.module`. Each rank makes one, and runs three **iterations**, each a clip and its
# backward. `call` says how to call the wrapper for one frame. `record_ddp` notes what happens, and catches an
# error so that we can see what led to it. "Off by" is the distance from one process's gradient, as a share of
# that gradient's norm.


# %%
def plainly(ddp, frame, previous):
    return ddp(frame, previous)


def experiment(Model=kit.Tracker, call=plainly, frames=2, **flags):
    def on_rank(rank, world_size):
        torch.manual_seed(0)
        ddp, errors = DDP(Model(), **flags), []
        with kit.record_ddp(ddp) as recording:
            for step in range(3):
                ddp.zero_grad()
                clip_loss(partial(call, ddp), kit.tracker_clip(rank, step, frames=frames)).backward()
                errors.append(gradient_error(gradients(ddp.module), one_process(step, frames)))
        return recording, errors

    (recording, errors), (_, others) = run_ranks(on_rank, backend="gloo")
    verdicts = ["right" if e < 1e-4 else f"off by {e:.0%}" for e in map(max, errors, others)]
    print("gradients by iteration:", ", ".join(verdicts + ["error"] * bool(recording.error)))
    if recording.error:
        changed = " ... training graph has changed" * ("graph has changed" in recording.error)
        print(f"{recording.error.split('. ')[0]}{changed}.")
    return recording


# %% [markdown]
# **Predict.** `head` is used in both frames. In one iteration, does its gradient cross to the other rank once,
# or twice? The timeline shows one iteration from left to right, with a bracket over each frame. Count the
# all-reduces in the bottom lane.

# %%
healthy = experiment()

assert healthy.count("all-reduce") == 3 and not healthy.error
kit.plot_events(healthy, "What does a healthy iteration look like?")

# %% [markdown] tags=["answer"]
# Once. Autograd adds up a parameter's contributions from all frames before it writes `.grad`. At that
# moment the gradient is **ready**, and a hook tells DDP's bookkeeper, the **reducer**. The reducer works by
# three rules:
#
# 1. A call of the wrapper tells it to expect a backward pass. It is an error to call the wrapper while some
#    gradients are ready and others are still awaited.
# 2. Each parameter reports ready exactly once.
# 3. When all the parameters in a group, or **bucket**, are ready, it all-reduces their gradients: a
#    **reduction**. (A large model has many buckets, so that sending overlaps with backward. Ours fits in
#    one.)
#
# Notice that `recall` is ready first: only frame 2 used it, and backward visits the last frame first.

# %% [markdown]
# **Predict.** With clips of one frame, `recall` is never used. Which iteration fails?

# %%
waiting = experiment(frames=1)

assert waiting.count("all-reduce") == 0
kit.plot_events(waiting, "What if a parameter is never used?")

# %% [markdown] tags=["answer"]
# The second. In the first, the reducer waits for `recall` and never sends the bucket, so each rank silently
# keeps its own gradients. Only the next call of the wrapper notices, by rule 1. **A test of DDP needs more
# than one iteration.**

# %% [markdown]
# This is the error's ordinary meaning, and the remedy that its full text suggests is right. With
# `find_unused_parameters=True`, DDP searches the graph behind the wrapper's output, and stops waiting for any
# parameter that it does not find.

# %%
assert not experiment(frames=1, find_unused_parameters=True).error

# %% [markdown]
# ## 2. The thread's error: a checkpoint around the wrapper
#
# Back to two frames, where every parameter gets a gradient. The asker wrapped each call of the model in a
# checkpoint. On several GPUs, "the model" is the DDP wrapper.


# %%
def around(ddp, frame, previous):
    return checkpoint(ddp, frame, previous, use_reentrant=False)


broken = experiment(call=around)

assert "Expected to have finished reduction" in broken.error
kit.plot_events(broken, "What does a checkpoint around the wrapper do?")

# %% [markdown]
# The same error, but now in the middle of the *first backward*. Read the timeline from the grey part on:
#
# 1. Frame 2 is replayed. A replay runs whatever you gave to `checkpoint`, so it calls the wrapper. No gradient
#    is ready yet, and the reducer does not mind.
# 2. `recall` reports ready. The reducer now waits for the rest of its bucket.
# 3. Frame 1 is replayed, and calls the wrapper again. The reducer takes this for a new iteration, and by rule 1
#    it complains that the last one is unfinished.
#
# The message goes on to list parameters that "did not receive grad".

# %%
listed = broken.error.split("did not receive grad for rank 0:")[1].splitlines()[0].split()
names = [name for name, _ in kit.Tracker().named_parameters()]

print(f"{len(listed)} of {len(names)}:", ", ".join(names[int(index)] for index in listed))

# %% [markdown]
# That is everything but `recall`, and it would explain the asker's long list. These parameters are not unused.
# Their turn had not come yet. So the message's own advice does not help, and nor does the thread's first
# suggestion, `static_graph=True`, which promises DDP that every iteration is alike. That only puts the error
# off by one iteration. (Section 4 explains both flags.)

# %%
for flags in {"find_unused_parameters": True}, {"static_graph": True}:
    print(f"\n{flags}")
    with redirect_stderr(StringIO()):  # PyTorch would also warn that it found nothing unused
        assert experiment(call=around, **flags).error

# %% [markdown]
# ### The fix: checkpoint inside
#
# A later reply suggests `use_reentrant=False`. That is good advice, but we have it already, as did the asker.
# What cured the asker's model was moving the checkpoints into its `forward`.


# %%
class Inside(kit.Tracker):
    reentrant = False

    def forward(self, frame, previous):
        x = self.stem(frame)
        if previous is not None:
            x = x + self.recall(previous)
        return self.head(checkpoint(self.block, x, use_reentrant=self.reentrant))


cured = experiment(Inside)

assert cured.count("replay", "DDP wrapper") == 0 and not cured.error
kit.plot_events(cured, "Why does a checkpoint inside work?")

# %% [markdown]
# The asker could not see why this matters, since the model's logic is unchanged. True: the arithmetic is the
# same. What changes is the top lane. The wrapper's `forward` has a side effect on the reducer, and now no
# replay repeats it.
#
# A reply in the thread gives this reason: the checkpoint now holds the model within, and no longer the wrapper.
# That is right, but it might tempt you to checkpoint `ddp.module` from the training loop.
#
# **Predict.** Does it raise an error?


# %%
def bypass(ddp, frame, previous):
    return checkpoint(ddp.module, frame, previous, use_reentrant=False)


print("all-reduces:", experiment(call=bypass).count("all-reduce"))

# %% [markdown] tags=["answer"]
# No error, and no averaging. The wrapper is never called, so the reducer never expects a backward pass, and each
# rank trains a model of its own. **Call the wrapper, and checkpoint inside it.**

# %% [markdown]
# ### Exercise 1: one checkpoint for each frame
#
# The asker began with one checkpoint around the whole model. That can work, with no edit to the model. Given a
# `Tracker`, return something to call as `ddp(frame, previous)`. On clips of eight frames it must give one
# process's gradients, in at most half the memory. The check runs your function on two ranks.


# %% tags=["exercise"]
def distribute(model):
    raise NotImplementedError


kit.check_distribute(distribute)

# %% [markdown] tags=["hint"]
# You need three layers: DDP outermost, then the checkpoint, then the model. DDP wraps only modules, so write a
# small `nn.Module` that holds the model and checkpoints it in `forward`.


# %% tags=["solution"]
class Checkpointed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return checkpoint(self.model, *inputs, use_reentrant=False)


def distribute(model):
    return DDP(Checkpointed(model))


kit.check_distribute(distribute)

# %% [markdown]
# ## 3. "Ready only once"
#
# The asker also wondered whether feeding one frame's output to the next has a bearing on `use_reentrant`, and was
# told that it should not. The feeding does not, but calling the same layers twice does.
#
# **Predict.** A reentrant checkpoint runs a small backward pass of its own. With two frames, how often does `block`
# report ready?


# %%
class InsideReentrant(Inside):
    reentrant = True


twice = experiment(InsideReentrant)

assert "ready only once" in twice.error
kit.plot_events(twice, "What does a reentrant checkpoint do to shared layers?")

# %% [markdown] tags=["answer"]
# Twice, which breaks rule 2. Each inner backward knows only its own frame, so it writes `.grad` as if the sum were
# complete. With `use_reentrant=False` there is one graph and one backward, and `block` is ready once.

# %% [markdown]
# torchviz shows the same, with one shared weight and two frames.

# %%
shared = nn.ModuleDict({"block": nn.Linear(2, 2, bias=False)})


def two_frames(use_reentrant):
    guess = start = torch.ones(1, 2, requires_grad=use_reentrant)  # or lesson 1's bug would cut it all off
    for _ in range(2):
        guess = checkpoint(shared.block, guess, use_reentrant=use_reentrant)
    return draw_graph(
        guess.sum(), shared, names={"input": start}, style="torchviz", title=f"use_reentrant={use_reentrant}"
    )


two_frames(True).beside(two_frames(False))

# %% [markdown]
# On the right, both frames lead to the weight's one `AccumulateGrad`, which waits for both and reports once. On the
# left the weight is not in the graph at all, only the input is. Each `CheckpointFunctionBackward` reports the weight
# separately. (Orange marks the inputs that those nodes have saved.)
#
# ## 4. What the two flags do, and what they hide
#
# | Flag | How the reducer learns what to wait for | It goes wrong when |
# |---|---|---|
# | none | It expects every parameter, once. | One is unused, or reports twice. |
# | `find_unused_parameters` | It searches the graph behind the wrapper's *latest* output. | A parameter that it did not find gets a gradient after all: one inside a reentrant checkpoint, or one used only by an earlier call that does not feed the latest. |
# | `static_graph` | It counts each parameter's reports in iteration 1, and expects the same ever after. | The counts change. |
#
# The asker ruled out `static_graph` because the first frame skips some parameters. But *static* means the same
# from one iteration to the next, and frames may differ as they like. It even cures "ready only once".

# %%
counted = experiment(InsideReentrant, static_graph=True)

assert not counted.error
kit.plot_events(counted, "How does static_graph cope with two reports?")

# %% [markdown]
# `block` still reports twice, but now the reducer expects that, and sends the bucket once.
#
# Both flags teach DDP to accept a parameter that has no gradient. Neither can ask *why* it has none. So let us bring
# back the bug from lesson 1: a reentrant checkpoint around the first layer, whose input needs no gradient.
#
# **Predict.** What happens with no flag? And after you follow the error's advice?


# %%
class LostStem(kit.Tracker):
    def forward(self, frame, previous):
        with kit.expect_warning("None of the inputs have requires_grad", quiet=True):
            x = checkpoint(self.stem, frame, use_reentrant=True)
        if previous is not None:
            x = x + self.recall(previous)
        return self.head(self.block(x))


for flags in {}, {"find_unused_parameters": True}, {"static_graph": True}:
    print(f"\n{flags or 'no flag'}")
    assert experiment(LostStem, **flags).count("gradient ready", "stem") == 0

# %% [markdown] tags=["answer"]
# The error was telling the truth: `stem` gets no gradient. Either flag silences it, and training carries on with a
# first layer that never learns. **Before you set a flag, find out which parameters are unused, and check that you
# meant them to be.**

# %% [markdown]
# ### The whole matrix
#
# `ddp_matrix` runs six kinds of checkpoint with each choice of flags, for four iterations on two ranks, and
# compares the gradients with one process's. "Inside" checkpoints `block`, and "around" the wrapper. Checkpoints are
# non-reentrant unless the row says otherwise.
#
# Each group of columns is one **workload**, a kind of clip. The third is the one that we have used so far, and the
# thread's. The first two are easier: their first frame is given zeros as its previous guess, so that no parameter is
# ever unused.

# %%
matrices = {
    workload: kit.ddp_matrix(workload) for workload in ("one frame", "two frames", "unused in frame 1")
}

assert all(set(matrix["inside"].values()) == {"ok"} for matrix in matrices.values())
kit.plot_ddp_matrix(matrices)

# %% [markdown]
# Only one kind of checkpoint is right in every column: **inside, non-reentrant**. The row of N is lesson 1's bug
# again: no input needs a gradient, so the whole model is cut off. And `find_unused_parameters` can *cause* a T, as
# on one frame: it cannot see into a reentrant checkpoint, so it writes `block` off, and then `block` reports.
#
# An error at least stops you. The red cells do not, until the next iteration. Here is the first of them.


# %%
def around_reentrant(ddp, frame, previous):
    return checkpoint(ddp, frame.clone().requires_grad_(), previous, use_reentrant=True)


half_averaged = experiment(call=around_reentrant)

assert half_averaged.count("all-reduce") == 1
kit.plot_events(half_averaged, "Why are the gradients wrong before any error?")

# %% [markdown]
# Each replay calls the wrapper and runs a backward of its own, so the reducer takes each *frame* for a whole
# iteration. Frame 2's is complete, and is averaged. Frame 1's never uses `recall`, so its bucket is never sent, and
# each rank keeps its own share of that frame. The optimizer would take one wrong step before the error comes.
# (`find_unused_parameters` stops the wait for `recall`, which is the one tick among them.)
#
# The row "around" passes the first two workloads by luck: no gradient happens to be ready before the last replay.
# Let the model end by adding a parameter, such as a learned offset, and it fails on a single frame.


# %%
class WithOffset(kit.Tracker):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, frame, previous):
        guess = torch.zeros(len(frame), 2) if previous is None else previous  # so that `recall` is used
        return super().forward(frame, guess) + self.offset


assert experiment(WithOffset, call=around, frames=1).error

# %% [markdown]
# ### Play
#
# The panel starts at the thread's case, and every change reruns two real ranks. Things to try:
#
# - Cure the thread's case with one click.
# - Find two different ways to get wrong gradients and no error.
# - Choose no checkpoint and "unused in frame 2". Which flag *causes* an error?

# %%
from helpers import kit  # so that this cell alone brings the panel back after a restart

kit.ddp_panel()

# %% [markdown]
# ### Exercise 2: clips of any length
#
# Now the clips' length changes from one iteration to the next, and some have a single frame. Write
# `distribute_ragged` for that, with the same targets: one process's gradients, in at most half the memory.


# %% tags=["exercise"]
def distribute_ragged(model):
    raise NotImplementedError


kit.check_distribute_ragged(distribute_ragged)

# %% [markdown] tags=["hint"]
# Start from your answer to exercise 1. An iteration with one frame leaves `recall` unused, on purpose, and the next
# one uses it. Only one of the two flags allows that.


# %% tags=["solution"]
class Checkpointed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return checkpoint(self.model, *inputs, use_reentrant=False)


def distribute_ragged(model):
    return DDP(Checkpointed(model), find_unused_parameters=True)


kit.check_distribute_ragged(distribute_ragged)

# %% [markdown]
# ## 5. Was it worth it?
#
# Now some real training, with a wider tracker and clips of eight frames. This time `run_ranks` chooses the
# devices: a GPU for each rank, if you have two, and otherwise the CPU. On GPUs, NVIDIA's library NCCL takes the
# place of `gloo`.


# %%
def train(Model, rank, world_size):
    here = "cuda" if dist.get_backend() == "nccl" else "cpu"
    torch.manual_seed(0)
    ddp = DDP(Model(width=64).to(here))
    for _ in range(3):  # the last is measured, once PyTorch and DDP have settled
        ddp.zero_grad()
        with track_memory(ddp) as trace:
            clip_loss(ddp, kit.tracker_clip(rank, frames=8, size=1024, device=here)).backward()
    first, losses = gradients(ddp.module), []
    optimizer = torch.optim.Adam(ddp.parameters(), lr=3e-3)
    for step in range(60):
        optimizer.zero_grad()
        loss = clip_loss(ddp, kit.tracker_clip(rank, step, frames=8, size=64, device=here))
        loss.backward()
        optimizer.step()
        losses.append(loss.item() / 8)
    return {"trace": trace, "gradients": first, "losses": losses}


runs = {"plain": run_ranks(partial(train, kit.Tracker)), "checkpointed": run_ranks(partial(train, Inside))}

# %% [markdown]
# **Predict.** Two ranks share the work. Do they also share the memory of the model?

# %%
rows = {
    f"{name}, rank {rank}": {
        "parameters (MiB)": result["trace"].breakdown["parameters"] / MiB,
        "peak (MiB)": result["trace"].total_peak / MiB,
        "same gradients as plain rank 0": same_gradients(result["gradients"], runs["plain"][0]["gradients"]),
    }
    for name, results in runs.items()
    for rank, result in enumerate(results)
}
where = runs["plain"][0]["trace"].device
assert all(row["same gradients as plain rank 0"] for row in rows.values())
kit.table(rows, f"One step on each rank, on {where.type.upper()}")

# %%
traces = {f"{name}, rank 0": results[0]["trace"] for name, results in runs.items()}
kit.plot_memory(traces, "What does each rank save?")

# %% [markdown] tags=["answer"]
# No: each rank holds a whole model, and all the activations of its own batch. (It also holds the reducer's
# buckets, as large again as the gradients, and counted with them here.) For a
# given batch on each rank, DDP saves no memory. The checkpoints do: each green tooth is one frame's replay.

# %% [markdown]
# And the training is the same, step for step.

# %%
charts = {
    f"loss per frame, rank {rank}": {name: results[rank]["losses"] for name, results in runs.items()}
    for rank in (0, 1)
}
for lines in charts.values():
    torch.testing.assert_close(lines["checkpointed"], lines["plain"], rtol=1e-3, atol=1e-4)
kit.plot_curves("Do checkpoints change the training?", charts, device=where, log=list(charts))

# %% [markdown]
# Outside a notebook, `torchrun` starts the ranks. The course's repository has this training as a script, for
# one machine or many: `examples/train_ddp.py`, explained in `docs/torchrun.md`.
#
# ```
# torchrun --standalone --nproc-per-node=2 examples/train_ddp.py
# ```
#
# ## 6. The object that changed before the replay
#
# The thread ends with a short program that fails in a different way, and it has no DDP in it. A `Tracks` object
# holds one tensor, `embed`, with a row for each thing being followed. The model reads it and adds five new tracks,
# and the loop stores the result back in the object. Ours has the same layout.


# %%
def follow(call, update, start=0, pixel_gradients=False):
    torch.manual_seed(0)
    model, tracks, loss = kit.TrackFinder(), kit.Tracks(torch.zeros(1, start, 10)), 0
    for image in torch.randn(2, 1, 3, 10, 10, requires_grad=pixel_gradients):
        found = call(model, image, tracks)
        loss = loss + found.abs().mean()
        tracks = update(tracks, found)
    with kit.limit_nested_backward():  # a safety net, explained below
        loss.backward()
    return loss.item(), gradients(model)


def overwrite(tracks, found):
    tracks.embed = found
    return tracks


# %% [markdown]
# **Predict.** We checkpoint each of two frames. How many tracks does the model see in each forward call, and in
# the first replay?


# %%
def checkpointed(model, image, tracks):
    return checkpoint(model, image, tracks, use_reentrant=False)


def talkative(model, image, tracks):
    def look(image, tracks):
        print("the model sees", tracks.embed.shape[1], "tracks")
        return model(image, tracks)

    return checkpointed(look, image, tracks)


with kit.expect_error("different metadata"):
    follow(talkative, overwrite)

# %% [markdown] tags=["answer"]
# Forward saw 0 tracks and then 5. The first replay, frame 2's, should have seen 5 again, and saw 10. A
# checkpoint keeps its arguments, but of an object it keeps only a *reference*, and by backward the loop has put
# the last frame's result in it. (The thread shows an older PyTorch's message for this:
# `mat1 and mat2 shapes cannot be multiplied`.)

# %% [markdown]
# ### The silent twin
#
# We were lucky that the shapes differed, because shape, type and device are all that PyTorch compares. Many trackers
# keep a fixed number of tracks, and normalise them.
#
# **Predict.** What happens if we always keep five?


# %%
def overwrite_five(tracks, found):
    tracks.embed = layer_norm(found[:, :5], [10])
    return tracks


plain_loss, right = follow(plainly, overwrite_five, start=5)
loss, found = follow(checkpointed, overwrite_five, start=5)

assert gradient_error(found, right) > 0.05
print(f"loss: {plain_loss:.6f} plain, {loss:.6f} checkpointed")
errors = {name: gradient_error({name: found[name]}, {name: right[name]}) for name in right}
worst = max(errors, key=errors.get)
print(f"no error, but the gradients are off by {gradient_error(found, right):.1%}")
print(f"that of {worst} is off by {errors[worst]:.0%}")

# %% [markdown] tags=["answer"]
# The same loss, no error, and wrong gradients: each replay read the *last* frame's tracks, so backward
# differentiated a computation that the forward pass never made. Only a gradient check finds this.

# %% [markdown]
# With `use_reentrant=True`, and images that require a gradient, it can be worse still. The replay reads the checkpoint's
# own output, so its inner backward arrives at the same checkpoint, which replays again, until memory runs out.
# `limit_nested_backward` in `follow` is there to stop that. **Leave it in.**


# %%
def reentrant(model, image, tracks):
    return checkpoint(model, image, tracks, use_reentrant=True)


def first_five(tracks, found):
    return overwrite(tracks, found[:, :5])


with kit.expect_error("might never end"):
    follow(reentrant, first_five, start=5, pixel_gradients=True)

# %% [markdown]
# ### The fix
#
# Never change what a checkpoint has been given. Make a new object for each frame, or pass the bare tensor.


# %%
def renew(tracks, found):
    return kit.Tracks(found)


def renew_five(tracks, found):
    return kit.Tracks(layer_norm(found[:, :5], [10]))


rows = {}
for name, update, start in ("growing", renew, 0), ("always five", renew_five, 5):
    (_, right), (_, found) = follow(plainly, update, start), follow(checkpointed, update, start)
    rows[name] = {"same gradients as plain": same_gradients(found, right)}
assert all(row["same gradients as plain"] for row in rows.values())
kit.table(rows, "A new object for each frame, on CPU")

# %% [markdown]
# The asker met the DDP error while trying to get round this one, and hoped that one fix would do. They are
# separate bugs, and a tracker needs both fixes. But they have one root: **a replay runs your code again, later,
# when the world has moved on.**
#
# ### Exercise 3: a loop that you cannot edit
#
# Someone else's loop calls your `look` for each frame, and then overwrites `tracks.embed`. Return
# `model(image, tracks)`, checkpointed, with the right gradients and at most half the memory.


# %% tags=["exercise"]
def look(model, image, tracks):
    raise NotImplementedError


kit.check_look(look)

# %% [markdown] tags=["hint"]
# The loop replaces the tensor in the object; it does not write into the tensor. So the checkpoint needs an object of
# its own that holds the same tensor. Do not detach it: gradients flow through it to earlier frames.


# %% tags=["solution"]
def look(model, image, tracks):
    return checkpoint(model, image, kit.Tracks(tracks.embed), use_reentrant=False)


kit.check_look(look)

# %% [markdown]
# ## 7. Let a tool find it
#
# The silent twin gave no sign at all. `audit` runs a step with its checkpoints and without them, and when they
# disagree it names what the replay did differently. (It works in one process: under DDP, give it the module
# inside the wrapper.)

# %%
torch.manual_seed(0)
finder, video = kit.TrackFinder(), torch.randn(2, 1, 3, 10, 10)


def tracking_step():
    tracks = kit.Tracks(torch.zeros(1, 5, 10))
    for image in video:
        overwrite_five(tracks, checkpointed(finder, image, tracks))
    return tracks.embed.abs().mean()


audit(finder, tracking_step)

# %% [markdown]
# ## What to remember
#
# | Symptom | Cause | Fix |
# |---|---|---|
# | `Expected to have finished reduction`, raised in backward | A replay calls the DDP wrapper | Checkpoint inside the model |
# | The same, raised in the next forward | A parameter got no gradient | Find out why; if it is meant, `find_unused_parameters=True` |
# | `Expected to mark a variable ready only once` | A reentrant checkpoint's layers run twice, or are hidden from `find_unused_parameters` | `use_reentrant=False` |
# | The same, with no checkpoint | `find_unused_parameters` searches only behind the last call's output | Leave the flag off, or loop over the frames inside `forward` |
# | `training graph has changed` | `static_graph`, though the parameters in use vary between iterations, or a replay calls the wrapper | `find_unused_parameters=True` instead; checkpoint inside |
# | A flag made the error go away, and the model is worse | A reentrant checkpoint cut off some layers | `use_reentrant=False`, and no flag |
# | No error, but the ranks drift apart | `ddp.module` is called, and the wrapper is not | Call the wrapper |
# | `Recomputed values ... have different metadata` | An object changed between forward and replay | A new object for each frame |
# | The right loss, wrong gradients | The same, with constant shapes | A new object for each frame |
# | Backward never ends | The same, in a reentrant checkpoint | A new object, and `use_reentrant=False` |
