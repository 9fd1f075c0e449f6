# %% [markdown]
# # Lesson 5. Checkpointing a real transformer
#
# In the **BERT thread**, someone put Hugging Face's BERT inside `checkpoint(...)`. Memory fell to about a
# fifth, training got faster, and the model got worse. The thread ends without an answer. Lesson 1 found the
# cause on a toy. Here we take the real `transformers` library, where a popular workaround leads into a second trap.
#
# By the end you will be able to:
#
# - tell a checkpoint that saves memory from one that has switched learning off;
# - turn on the library's own checkpointing, and prove that it runs;
# - checkpoint a frozen model that trains only adapters;
# - choose what to keep and what to recompute.
#
# **Time:** about 35 minutes, after lesson 1; Run All takes under a minute.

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
from copy import deepcopy
from functools import partial
from importlib.metadata import version

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification

from helpers import audit, draw_graph, kit, predict_memory, track_memory
from helpers.kit import MiB, gradients, has_gradient, same_gradients

device = kit.prepare()

# %% [markdown]
# ## 1. The model
#
# By default this is a real `BertModel`, but small and with random weights, so nothing is downloaded. To use
# a pretrained one, set the switch below. That fetches 440 MB, and without a GPU Run All then takes
# a few minutes and 5 GB of memory.

# %%
PRETRAINED = None  # the switch: "google-bert/bert-base-uncased"

original = kit.load_bert(PRETRAINED)
(ids, mask, segments), labels = kit.bert_batch(2 if PRETRAINED else 8, 64, device=device)

config = original.config
print(f"transformers {version('transformers')}")
print(f"{config.num_hidden_layers} layers of width {config.hidden_size}")
print(f"inputs: three tensors of {ids.dtype}, each {list(ids.shape)}")

# %% [markdown]
# BERT takes word `ids`, a `mask` that is 0 on padding, and `segments`, which say whether a word is in the first
# or the second sentence. (These have nothing to do with a checkpoint's segment.) `BertClassifier` adds a
# linear `head` on BERT's `pooler_output`, which sums up each whole text in one vector.
#
# `measure` runs one step. It fixes the seed, so that dropout drops the same units each time, and it counts how often
# each layer runs.


# %%
def fresh():
    torch.manual_seed(0)
    return kit.BertClassifier(deepcopy(original)).to(device).train()


def plainly(model, ids, mask, segments):
    return model(ids, mask, segments)


def measure(model, forward=plainly):
    model.zero_grad()
    torch.manual_seed(0)
    with kit.layer_runs(model.bert) as runs, track_memory(model) as trace:
        cross_entropy(forward(model, ids, mask, segments), labels).backward()
    return trace, gradients(model), runs


# %% [markdown]
# `summary` turns that into a row of a table. Beside the whole peak it gives the most memory that activations,
# kept or recomputed, ever take: the only part that a checkpoint can shrink. "BERT gradients" counts the
# parameter tensors that get a gradient, and "plain" means without checkpoints.


# %%
def summary(model, right, forward=plainly):
    trace, found, runs = measure(model, forward)
    sizes = trace.timeline()[1]
    activations = map(sum, zip(sizes["activations"], sizes["recomputed activations"], strict=True))
    return {
        "BERT gradients": has_gradient(model.bert),
        "same as plain": same_gradients(found, right),
        "runs of a layer": max(runs),
        "activations (MiB)": max(activations) / MiB,
        "peak (MiB)": trace.total_peak / MiB,
    }


ON = f"on {device.type.upper()}"
_, right, _ = measure(fresh())
plain = summary(fresh(), right)
kit.table({"plain": plain}, f"One step, {ON}")

# %% [markdown]
# ## 2. Three symptoms, one cause
#
# The thread's code predates `use_reentrant`, so its checkpoint is the reentrant kind. That kind passes on no
# keyword arguments, which is why the thread wraps BERT in a little function. Ours also picks out one tensor;
# section 3 shows why.

# %%
with kit.expect_error("Unexpected keyword arguments"):
    checkpoint(fresh().bert, ids, attention_mask=mask, use_reentrant=True)


# %%
def as_in_the_thread(model, ids, mask, segments):
    def run(ids, mask, segments):
        return model.bert(ids, attention_mask=mask, token_type_ids=segments).pooler_output

    return model.head(checkpoint(run, ids, mask, segments, use_reentrant=True))


warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # lesson 1 showed this one

# %% [markdown]
# To see the third symptom we need something to learn. The thread's task was summarisation; ours is to say
# whether most of a short sentence's ids are odd. Guessing scores about 50%.


# %%
def train(model, forward=plainly):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5 if PRETRAINED else 1e-3, fused=True)
    losses = []
    for step in range(40):
        batch, answers = kit.bert_batch(16, 6, seed=step, device=device)
        optimizer.zero_grad()
        loss = cross_entropy(forward(model, *batch), answers)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    batch, answers = kit.bert_batch(200, 6, seed=1000, device=device)
    with torch.no_grad():
        return losses, 100 * (model.eval()(*batch).argmax(1) == answers).float().mean().item()


# %% [markdown]
# One reply suspected that parts of the model were not being run at all. For comparison, here is also a BERT
# that we switch off on purpose, with `no_grad`.
#
# **Predict.** Do the layers in the thread's version run twice, once or never?


# %%
def under_no_grad(model, ids, mask, segments):
    with torch.no_grad():
        output = model.bert(ids, attention_mask=mask, token_type_ids=segments)
    return model.head(output.pooler_output)


rows, losses = {}, {}
for name, forward in {"plain": plainly, "the thread": as_in_the_thread, "`no_grad`": under_no_grad}.items():
    model = fresh()
    rows[name] = summary(model, right, forward)
    rows[name]["step (ms)"] = kit.milliseconds(lambda: forward(model, ids, mask, segments).sum().backward())
    losses[name], rows[name]["accuracy (%)"] = train(fresh(), forward)

assert rows["the thread"]["BERT gradients"].startswith("0 of")
kit.table(rows, f"Smaller, faster and worse, {ON}")

# %% [markdown] tags=["answer"]
# Once. The forward pass runs in full; what is missing is backward. The checkpoint's arguments are all
# integers, so it never enters the graph, and the thread's row matches the `no_grad` row. BERT keeps no
# activations (smaller), is never differentiated (faster) and never learns (worse).

# %% [markdown]
# Here are the bug and its fix as torchviz draws them, with a table of two word vectors in place of BERT.

# %%
tiny = nn.ModuleDict({"bert": nn.Embedding(2, 2), "head": nn.Linear(2, 1, bias=False)})


def picture(use_reentrant):
    loss = tiny.head(checkpoint(tiny.bert, torch.tensor([0, 1]), use_reentrant=use_reentrant)).sum()
    return draw_graph(loss, tiny, style="torchviz", title=f"use_reentrant={use_reentrant}")


picture(True).beside(picture(False))

# %% [markdown]
# You need no table or picture to find that out. Give `audit` a model and a function that returns the
# loss. It runs the step as written, and again with every checkpoint turned into a plain call. (Its peaks are lower
# than the table's, because they leave out what existed before the step, such as the weights.)


# %%
def audit_step(model, forward=plainly):
    return audit(model, lambda: cross_entropy(forward(model, ids, mask, segments), labels))


report = audit_step(fresh(), as_in_the_thread)
assert [finding.code for finding in report.findings] == ["missing-gradient"]
report

# %% [markdown]
# ## 3. The trap behind the cure
#
# The thread ends on the idea of making the input require a gradient. Integers cannot, so a common
# workaround is to pass a **dummy**: a float that requires a gradient, and that the function ignores.
# Make it on the model's device. A checkpoint rewinds a GPU's random generator only if one of its positional arguments
# is on that GPU. With a dummy on the CPU alone, the replay's dropout differs, and the gradients are silently wrong.
#
# **Predict.** These two differ only in where they pick out `pooler_output`. Do both learn?

# %%
dummy = torch.ones(1, device=device, requires_grad=True)


def pick_inside(model, ids, mask, segments):
    def run(dummy):
        return model.bert(ids, attention_mask=mask, token_type_ids=segments).pooler_output

    return model.head(checkpoint(run, dummy, use_reentrant=True))


def pick_outside(model, ids, mask, segments):
    def run(dummy):
        return model.bert(ids, attention_mask=mask, token_type_ids=segments)

    return model.head(checkpoint(run, dummy, use_reentrant=True).pooler_output)


rows = {"plain": plain} | {f.__name__: summary(fresh(), right, f) for f in (pick_inside, pick_outside)}
assert rows["pick_inside"]["same as plain"] and not rows["pick_outside"]["same as plain"]
kit.table(rows, f"A reentrant checkpoint with a dummy, {ON}")

# %% [markdown] tags=["answer"]
# The first learns, but its saving has gone; section 4 comes back to that.
# The second is as broken as before, and this time PyTorch has no warning to give, since an input does require a
# gradient.

# %% [markdown]
# The reason is what BERT returns.

# %%
with torch.no_grad():
    output = original(ids.cpu())
first, second = output  # the thread unpacks BERT's result like this

print(f"{type(output).__name__} is a dict: {isinstance(output, dict)}")
print(f"unpacking it gives {first!r} and {second!r}")

# %% [markdown]
# It is a **`ModelOutput`**, a kind of dict. BERT returned a tuple when the thread was written; today the same
# unpacking gives you the *names* of the tensors. And a reentrant checkpoint connects to the graph only a tensor, or the
# tensors in a tuple. A dict passes through untouched, and the tensors in it have no history.

# %%
model = fresh()
tensor = draw_graph(
    pick_inside(model, ids, mask, segments).sum(), model, names={"dummy": dummy}, title="returns a tensor"
)
wrapped = draw_graph(pick_outside(model, ids, mask, segments).sum(), model, title="returns a ModelOutput")
assert wrapped.cut_off
tensor.beside(wrapped)

# %% [markdown]
# The damage is the same as in section 2, but the cause is not, and `audit` tells them apart.

# %%
audit_step(fresh(), pick_outside)

# %% [markdown]
# ### Exercise 1: no dummy
#
# Suppose that you are stuck with one reentrant checkpoint around BERT's layers. Get the right gradients
# without a dummy, by giving the checkpoint a float that BERT really needs. `model.bert.get_input_embeddings()` is the
# layer that turns ids into vectors, and BERT accepts its result as `inputs_embeds=`, in place of the ids.


# %% tags=["exercise"]
def reentrant_forward(model, ids, mask, segments):
    raise NotImplementedError


kit.check_reentrant_bert(reentrant_forward)

# %% [markdown] tags=["hint"]
# Look the words up *before* the checkpoint, and pass the vectors as its argument. Mind what your function returns.


# %% tags=["solution"]
def reentrant_forward(model, ids, mask, segments):
    def run(vectors):
        return model.bert(inputs_embeds=vectors, attention_mask=mask, token_type_ids=segments).pooler_output

    vectors = model.bert.get_input_embeddings()(ids)
    return model.head(checkpoint(run, vectors, use_reentrant=True))


kit.check_reentrant_bert(reentrant_forward)

# %% [markdown]
# ## 4. The whole model, or each layer?
#
# `use_reentrant=False` needs none of those tricks. It takes integers, keywords and a `ModelOutput`. (Still pass
# one input by position, for the GPU's generator.)


# %%
def whole(model, ids, mask, segments):
    output = checkpoint(model.bert, ids, attention_mask=mask, token_type_ids=segments, use_reentrant=False)
    return model.head(output.pooler_output)


# %% [markdown]
# The library can also put a checkpoint around each layer itself. Its method has two names:
# `gradient_checkpointing_enable` in transformers 5.15, and `activation_checkpointing_enable` in 5.27, where
# the old name still works but warns. Both take a dict of options for `checkpoint`.


# %%
def checkpoint_layers(model, use_reentrant=False, **options):
    bert = model.bert
    enable = getattr(bert, "activation_checkpointing_enable", None) or bert.gradient_checkpointing_enable
    enable({"use_reentrant": use_reentrant, **options})
    return model


# %% [markdown]
# With no dict at all, the library chooses `use_reentrant=False`. But your dict *replaces* its default. One
# without that key, even an empty one, leaves the choice to PyTorch, as in lesson 1. So ours always has it.
#
# **Predict.** Both versions run every layer twice. Do they save the same?

# %%
rows = {"plain": plain, "whole model": summary(fresh(), right, whole)}
rows["each layer"] = each_layer = summary(checkpoint_layers(fresh()), right)

assert all(row["same as plain"] for row in rows.values())
assert each_layer["activations (MiB)"] < 0.5 * rows["whole model"]["activations (MiB)"]
kit.table(rows, f"Non-reentrant checkpoints, {ON}")

# %%
traces = {"plain": measure(fresh())[0], "whole model": measure(fresh(), whole)[0]}
traces["each layer"] = measure(checkpoint_layers(fresh()))[0]
kit.plot_memory(traces, "Where should BERT's checkpoints go?")

# %% [markdown] tags=["answer"]
# A checkpoint on each layer rebuilds one layer at a time: one green tooth each. A single checkpoint
# only moves the mountain into backward. The thread's first reply expected that, unless BERT was only one
# part of the network, as it turned out to be. That matters: whatever comes *after* BERT has freed its
# activations by the time BERT is replayed, so the two never add up. Our head is too small to gain from that.
#
# (With the pretrained model, parameters and their gradients dwarf the activations of our small batch, so the peak does not
# move. Activations grow with the batch; those two do not.)

# %% [markdown]
# Here is BERT-base at its real size, with 32 texts of 512 tokens on a GPU. This is a **prediction** (lesson 7).


# %%
def real_bert(checkpointed):
    model = AutoModelForSequenceClassification.from_config(kit.model_config("BERT-base")).to("cuda").train()
    texts = torch.randint(1000, (32, 512), device="cuda")
    if checkpointed:
        checkpoint_layers(model)
    return model, lambda: model(texts).logits.mean(), torch.optim.AdamW(model.parameters())


ways = {"plain": lambda: real_bert(False), "each layer checkpointed": lambda: real_bert(True)}
kit.plot_memory({name: predict_memory(way, "T4") for name, way in ways.items()}, "What would a GPU save?")

# %% [markdown]
# The thread's author reported the same speed-up and the same harm from the library's own option. With today's
# library and `use_reentrant=False` we cannot reproduce that: the checkpointed run lies on top of the plain one.

# %%
curves = {"plain": losses["plain"], "the thread's checkpoint": losses["the thread"]}
curves["each layer checkpointed"], _ = train(checkpoint_layers(fresh()))

torch.testing.assert_close(curves["each layer checkpointed"], curves["plain"], rtol=0.01, atol=0.01)
kit.plot_curves("Does the checkpointed BERT learn?", {"training loss": curves}, smooth=5)

# %%
report = audit_step(checkpoint_layers(fresh()))
assert report.ok
report

# %% [markdown]
# ## 5. On, but not running
#
# **Predict.** We load a model, turn checkpointing on, and take a step. What have we forgotten?

# %%
loaded = kit.BertClassifier(deepcopy(original)).to(device)  # as fresh(), less one call
_, right_in_eval, _ = measure(loaded)

rows = {"as loaded": summary(loaded, right_in_eval)}
rows["enabled"] = summary(checkpoint_layers(loaded), right_in_eval)
rows["enabled, and `train()`"] = each_layer
assert rows["enabled"]["same as plain"] and rows["enabled"]["runs of a layer"] == 1
kit.table(rows, f"What does enabling change? One step, {ON}")

# %% [markdown] tags=["answer"]
# `from_pretrained` returns a model in eval mode, and so does `kit.load_bert`. The library checkpoints only in
# training mode. Gradients flow in either, so the model learns, but enabling changes nothing. (The first two rows
# are below section 1's only because dropout is off too.) The same happens if a validation pass calls `eval()` and nothing calls `train()` afterwards.

# %% [markdown]
# No gradient is wrong here, but `audit` does not call that a pass:

# %%
report = audit_step(loaded)
assert not report.ok
report

# %% [markdown]
# ## 6. Frozen embeddings, and adapters
#
# Large models are often tuned through **adapters** (LoRA is the best-known kind). The model's own weights are
# frozen, and small trainable matrices are added inside its layers. Backward still passes through every layer, so their
# activations still fill memory.
#
# But frozen embeddings give the first layer an input that needs no gradient. The library guards against that
# with a **hook**, a function that runs after the embeddings and calls `requires_grad_()` on their output.
# Enabling checkpointing installs it. Checkpoints that you write yourself do not get it.
#
# **Predict.** Which kind of checkpoint survives without the hook?

# %%
_, right_adapted, _ = measure(fresh().add_adapters())
rows = {"plain": summary(fresh().add_adapters(), right_adapted)}
for use_reentrant in (True, False):
    for hook in (True, False):
        model = checkpoint_layers(fresh().add_adapters(), use_reentrant)
        if not hook:
            model.bert.disable_input_require_grads()
        name = f"`use_reentrant={use_reentrant}`, {'hook' if hook else 'no hook'}"
        rows[name] = summary(model, right_adapted)

assert [row["same as plain"] for row in rows.values()] == [True, True, False, True, True]
kit.table(rows, f"Frozen BERT with adapters, each layer checkpointed, {ON}")

# %% [markdown] tags=["answer"]
# In BERT only the adapters are trainable, so the plain row's count is the one to reach. Reentrant checkpoints without the hook
# lose every adapter: the first layer's output needs no gradient, so neither does the second's, and so on. The
# head still learns, so the loss can fall and hide the fault.

# %% [markdown]
# You can install the hook yourself, and it is often recommended. Would it have helped the thread?

# %%
model = fresh()
model.bert.enable_input_require_grads()
measure(model, as_in_the_thread)
print("BERT's parameters with a gradient:", has_gradient(model.bert))

# %% [markdown]
# No. There the embeddings are *inside* the checkpoint, which has already judged its arguments by the time the hook runs.
#
# ### Exercise 2: ready for adapter training
#
# You are given a model that has just been loaded, and has had its adapters added. Set it up so that
# `model(ids, mask, segments)` gives the adapters their gradients in at most half of the plain peak.


# %% tags=["exercise"]
def set_up_adapters(model):
    raise NotImplementedError


kit.check_adapter_training(set_up_adapters)

# %% [markdown] tags=["hint"]
# It takes two calls. Section 5 is about the one that is easy to forget.


# %% tags=["solution"]
def set_up_adapters(model):
    checkpoint_layers(model, use_reentrant=False)
    model.train()


kit.check_adapter_training(set_up_adapters)

# %% [markdown]
# ## 7. Selective checkpointing
#
# So far a replay repeats everything. But operations differ: a linear layer's matrix product takes much arithmetic,
# while GELU (BERT's smooth ReLU) or LayerNorm takes little and fills just as much memory. **Selective checkpointing** keeps the
# results of the operations that you name, and recomputes the rest. PyTorch calls a linear layer's
# operation `addmm`, and `checkpoint` takes your choice through its `context_fn` option.

# %%
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def arithmetic(model):
    with FlopCounterMode(display=False) as counter:
        model(ids, mask, segments).sum().backward()
    return counter.get_total_flops() / 1e9


# %% [markdown]
# Timings are noisy, so `arithmetic` counts instead: the floating-point operations in a step's matrix products, in
# billions (GFLOP).
#
# **Predict.** Where will the selective version lie between the other two, in memory and in arithmetic?

# %%
rows = {}
for name, options in {"plain": None, "selective": {"context_fn": keep_products}, "each layer": {}}.items():
    model = fresh() if options is None else checkpoint_layers(fresh(), **options)
    rows[name] = summary(model, right) | {"GFLOP": arithmetic(model)}

assert all(row["same as plain"] for row in rows.values())
assert rows["selective"]["GFLOP"] < rows["each layer"]["GFLOP"]
kit.table(rows, f"Keeping the linear layers' results, {ON}")

# %% [markdown] tags=["answer"]
# It avoids most of the extra arithmetic, and gives back some of the saving. The layers still run twice, but in
# the replay each `addmm` just hands over the result that was kept. Deciding what to keep costs a Python call for each
# operation, so time it before you adopt it: on a small model it can cost more than it saves.

# %% [markdown]
# ### Exercise 3: three layers out of six
#
# You can also be selective about layers. Each of `model.bert.encoder.layer` has a flag, `gradient_checkpointing`,
# which enabling sets to `True`. You can afford to replay three of the small model's six layers. Choose three that
# bring the peak as low as it can go.


# %% tags=["exercise"]
def checkpoint_three(model):
    raise NotImplementedError


kit.check_three_layers(checkpoint_three)

# %% [markdown] tags=["hint"]
# Backward starts at the last layer. If that one is checkpointed, what else is in memory during its replay?


# %% tags=["solution"]
def checkpoint_three(model):
    checkpoint_layers(model)
    for layer in model.bert.encoder.layer[3:]:
        layer.gradient_checkpointing = False


kit.check_three_layers(checkpoint_three)

# %% [markdown]
# ### Play
#
# Each change reruns one step of a four-layer random BERT, and compares it with the same model without checkpoints.
#
# 1. The panel starts as the thread did. Which workaround fixes it, and what does the fixed step save?
# 2. Keep that workaround, and break the step again with one click.
# 3. Checkpoint each layer, and find two settings that defeat it: one loses the gradients, the other the saving.

# %%
from helpers import kit  # so that this cell alone brings the panel back after a restart

kit.bert_panel()

# %% [markdown]
# ## What to remember
#
# | Symptom | Cause | Fix |
# |---|---|---|
# | Smaller, faster and worse | A reentrant checkpoint is given only integers | The library's checkpointing, with `use_reentrant=False` |
# | The same with a dummy, and no warning | The checkpoint returns a `ModelOutput` | `use_reentrant=False`, or return a tensor |
# | With a dummy, wrong gradients on a GPU only | No positional argument is on the GPU, so its generator is not rewound | Make the dummy on the model's device |
# | BERT's outputs are strings | Unpacking a `ModelOutput` gives its keys | Use its attributes |
# | Right gradients, no saving; layers run twice | One checkpoint holds the whole model | Checkpoint each layer |
# | Right gradients, no saving; layers run once | The model is in eval mode | `model.train()` |
# | A warning about `use_reentrant` after you passed options | Your dict replaced the library's default | Put `"use_reentrant": False` in it |
# | Adapters get no gradient | Frozen embeddings feed a reentrant checkpoint | `use_reentrant=False`, or `enable_input_require_grads()` |
# | Replays cost too much | Everything is recomputed | Keep the matrix products, or leave the last layers plain |
