"""Code as people write it for a GPU. The truth is arithmetic, or a real run of kernels that are alike."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout, scaled_dot_product_attention
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from autograd_clinic import Gpu, predict_memory, track_memory

MIB = 2**20
ROWS, WIDTH = 2048, 128
ACTIVATION = 4 * ROWS * WIDTH


def layers(count=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)))


def trained(forward=lambda model, x: model(x), optimizer=lambda weights: None, device="cuda", make=layers):
    model, x = make().to(device), torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    return model, lambda: forward(model, x).square().mean(), optimizer(model.parameters())


def predicted(*args, **kwargs):
    return predict_memory(partial(trained, *args, **kwargs))


def inside_a_step(look, **options):
    """What `look(x)` returns, and the bytes that it adds to the GPU."""
    seen = []

    def forward(model, x):
        model(x)  # takes cuBLAS's workspace
        before = torch.cuda.memory_allocated()
        seen.append(look(x))
        seen.append(torch.cuda.memory_allocated() - before)
        return model(x)

    return predict_memory(partial(trained, forward), steps=1, **options), *seen


def lasting_peak(trace):
    total = peak = 0
    for change in trace._measured.changes:
        if not change.block.scratch and change.block.module != "(cuBLAS workspace)":
            peak = max(peak, total := total + change.size)
    return peak


def keep_products(context, operator, *args, **kwargs):
    is_product = operator is torch.ops.aten.addmm.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def in_pairs(model, x, **options):
    for start in range(0, len(model), 4):
        x = checkpoint(model[start : start + 4], x, **options)
    return x


FORWARDS = {
    "plain": lambda model, x: model(x),
    "reentrant": partial(in_pairs, use_reentrant=True),
    "non-reentrant": partial(in_pairs, use_reentrant=False),
    "sequential": lambda model, x: checkpoint_sequential(model, 4, x, use_reentrant=False),
    "nested": lambda model, x: checkpoint(
        partial(in_pairs, use_reentrant=False), model, x, use_reentrant=False
    ),
    "selective": partial(
        in_pairs, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, keep_products)
    ),
}


def assert_as_on_the_cpu(forward, make):
    model, step, _ = trained(forward, device="cpu", make=make)
    with track_memory(model) as trace:
        step().backward()
    prediction = predict_memory(partial(trained, forward, make=make), steps=1)
    assert lasting_peak(prediction.trace) == pytest.approx(lasting_peak(trace) + ACTIVATION, rel=0.02)
    assert not prediction.lower_bound


@pytest.mark.parametrize("name", FORWARDS)
def test_each_kind_of_checkpoint_keeps_what_it_really_keeps(name):
    assert_as_on_the_cpu(FORWARDS[name], partial(layers, 16))


@pytest.mark.parametrize("seed", range(8))
def test_random_models_with_frozen_parts(seed):
    def make():
        chance = random.Random(seed)
        kinds = [partial(nn.Linear, WIDTH, WIDTH), partial(nn.LayerNorm, WIDTH), nn.GELU, nn.ReLU, nn.SiLU]
        parts = [chance.choice(kinds)().requires_grad_(chance.random() < 0.6) for _ in range(12)]
        return nn.Sequential(*parts)

    assert_as_on_the_cpu(random.Random(seed).choice(list(FORWARDS.values())), make)


@pytest.mark.parametrize("pinned", [False, True])
def test_offloaded_activations_leave_the_gpu(pinned):
    def offloaded(model, x):
        with torch.autograd.graph.save_on_cpu(pin_memory=pinned):
            return model(x)

    short, long = (predicted(offloaded, make=partial(layers, count)) for count in (4, 16))
    assert long.allocated_peak - short.allocated_peak < 3 * ACTIVATION


MOVES = {
    "to": lambda value: value.to("cuda"),
    "cuda": lambda value: value.cuda(),
    "number": lambda value: value.to(0),
    "keyword": lambda value: value.to(device=torch.device("cuda:0"), non_blocking=True),
    "if available": lambda value: value.to("cuda" if torch.cuda.is_available() else "cpu"),
    "never": lambda value: value,
}


@pytest.mark.parametrize("name", MOVES)
def test_every_way_onto_the_gpu_gives_the_same(name):
    def build():
        model, x = MOVES[name](layers()), MOVES[name](torch.randn(ROWS, WIDTH)).requires_grad_()
        return model, lambda: model(x).square().mean(), None

    assert predict_memory(build).allocated_peak == predicted().allocated_peak


def test_a_device_block():
    def build():
        with torch.device("cuda"):
            model, x = layers(), torch.randn(ROWS, WIDTH, requires_grad=True)
        return model, lambda: model(x).square().mean(), None

    assert predict_memory(build).allocated_peak == predicted().allocated_peak


@pytest.mark.parametrize("is_real", [False, True], ids=["made in build", "made outside"])
def test_a_dataset_stays_on_the_host_and_its_batches_do_not(is_real):
    def build(count):
        data = outside[count] if is_real else torch.zeros(count * ROWS, WIDTH)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), ROWS // 8, shuffle=True)
        model, batches = layers().cuda(), iter(loader)
        return model, lambda: model(next(batches)[0].cuda()).sum(), None

    outside = {count: torch.zeros(count * ROWS, WIDTH) for count in (1, 4)}
    small, large = (predict_memory(partial(build, count)) for count in (1, 4))
    assert small.allocated_peak == large.allocated_peak and not small.lower_bound


def test_the_users_code_sees_a_gpu():
    _, seen, _ = inside_a_step(lambda x: (x.is_cuda, x.device, x.cpu().device.type, x.cpu().is_cuda))
    assert seen == (True, torch.device("cuda:0"), "cpu", False)
    assert inside_a_step(lambda x: torch.zeros(MIB, device=x.device))[2] == 4 * MIB
    assert inside_a_step(lambda x: torch.zeros(MIB))[2] == 0

    def in_a_block(x):
        with torch.device("cuda"):
            return torch.zeros(MIB)

    assert inside_a_step(in_a_block)[2] == 4 * MIB


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_autocast_follows_cudas_lists(dtype):
    def look(x):
        with torch.autocast(x.device.type, dtype):
            y = x @ x.T[:, :8]
            results = y, y.softmax(-1), y.exp(), y.sum(), nn.functional.layer_norm(y, [8]), y.relu()
            with torch.autocast("cuda", enabled=False):
                return [one.dtype for one in (*results, x @ x.T[:, :8])]

    low, full = dtype or torch.float16, torch.float32
    assert inside_a_step(look, gpu="L4")[1] == [low, full, full, full, full, low, full]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_runs_under_the_same_autocast(reentrant):
    seen = []

    def block(model, x):
        seen.append(model[0](x).dtype)
        return model(x)

    def forward(model, x):
        with torch.cuda.amp.autocast():
            return checkpoint(block, model, x, use_reentrant=reentrant)

    assert predicted(forward).trace.total_peak and seen == [torch.float16] * 4


def test_a_loop_with_a_scaler_clipping_and_logging():
    def build():
        model, step, optimizer = trained(optimizer=torch.optim.AdamW)
        scaler = torch.amp.GradScaler("cuda")

        def whole():
            scaler.scale(loss := step()).backward()
            assert torch.isfinite(loss) and not loss.isnan()
            scaler.unscale_(optimizer)
            log.append(f"{loss.item():.2f} {nn.utils.clip_grad_norm_(model.parameters(), 1.0):.2f}")
            scaler.step(optimizer)
            scaler.update()
            return step()

        return model, whole, optimizer

    log = []
    prediction = predict_memory(build)
    assert len(log) == 2 and not prediction.lower_bound
    assert any("reads numbers" in text for text in prediction.assumptions)


def test_dropout_keeps_one_byte_for_each_value():
    assert inside_a_step(lambda x: dropout(x, 0.1))[2] == ACTIVATION + ACTIVATION // 4


# The copies of the weights that each holds during its update, besides weights and gradients.
OPTIMIZERS = {
    "SGD": (torch.optim.SGD, 0),
    "momentum": (partial(torch.optim.SGD, momentum=0.9), 1),
    "Adam": (torch.optim.Adam, 3),
    "AdamW": (torch.optim.AdamW, 3),
    "amsgrad": (partial(torch.optim.Adam, amsgrad=True), 4),
    "fused": (partial(torch.optim.AdamW, fused=True), 2),
    "one at a time": (partial(torch.optim.AdamW, foreach=False), 2),
    "capturable": (partial(torch.optim.AdamW, capturable=True), 3),
    "RMSprop": (torch.optim.RMSprop, 2),
    "Adafactor": (torch.optim.Adafactor, 0),
}


def wide(optimizer):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(24))).cuda()
    return model, lambda: model(torch.ones(1, 2048).cuda()).sum(), optimizer(model.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_in_their_cuda_defaults(name):
    optimizer, copies = OPTIMIZERS[name]
    prediction, weights = predict_memory(partial(wide, optimizer)), 24 * 16 * MIB
    assert prediction.allocated_peak / weights == pytest.approx(2 + copies, abs=0.2)
    assert prediction.trace.breakdown["parameters"] == weights


@pytest.mark.parametrize("name", ["Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "ASGD", "Muon"])
def test_the_other_stock_optimizers_have_their_state(name):
    shares = predict_memory(partial(wide, getattr(torch.optim, name))).trace.breakdown
    assert shares["optimizer state"] >= shares["parameters"] > 0


@pytest.mark.parametrize(
    ("dtype", "groups", "masked", "options", "kernel"),
    [
        (torch.float16, 4, False, {"gpu": "A100 40GB"}, "flash"),
        (torch.float16, 2, False, {"gpu": "A100 40GB"}, "flash"),
        (torch.float16, 4, True, {"gpu": "A100 40GB"}, "memory-efficient"),
        (torch.float32, 4, False, {"gpu": "A100 40GB"}, "memory-efficient"),
        (torch.float16, 4, False, {"gpu": "RTX 3060", "system": "windows"}, "memory-efficient"),
        (torch.float16, 4, False, {}, "memory-efficient"),
        (torch.bfloat16, 4, False, {}, "math"),
        (torch.float16, 2, False, {"torch_version": "2.13"}, "math"),
        (torch.float16, 2, False, {"torch_version": "2.14"}, "memory-efficient"),
    ],
)
def test_only_the_math_kernel_keeps_the_scores(dtype, groups, masked, options, kernel):
    def look(x):
        query = x.to(dtype).view(1, 4, 1024, 64)
        mask = torch.ones(1, 1, 1, 1024, dtype=torch.bool, device="cuda") if masked else None
        return scaled_dot_product_attention(query, *[query[:, :groups]] * 2, mask, enable_gqa=groups < 4)

    prediction, _, kept = inside_a_step(look, **options)
    assert f"Attention takes PyTorch's {kernel} kernel." in prediction.assumptions
    assert (kept >= 4 * 4 * 1024 * 1024) == (kernel == "math")


def test_pytorchs_own_transformer_with_a_padding_mask():
    def build():
        model = nn.Transformer(64, 4, 2, 2, 128, batch_first=True).cuda()
        x, padding = torch.randn(8, 100, 64).cuda(), torch.zeros(8, 100, dtype=torch.bool).cuda()
        mask = nn.Transformer.generate_square_subsequent_mask(100, "cuda")
        return model, lambda: model(x, x, tgt_mask=mask, src_key_padding_mask=padding).sum(), None

    prediction = predict_memory(build)
    assert not prediction.lower_bound and "memory-efficient" in " ".join(prediction.assumptions)


def test_lazy_layers_custom_functions_and_second_derivatives():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    def penalty(model, x):
        return torch.autograd.grad(Doubled.apply(model(x)).sum(), x, create_graph=True)[0]

    assert predicted(penalty).allocated_peak > predicted().allocated_peak + 4 * ACTIVATION
    lazy = predicted(make=lambda: nn.LazyLinear(WIDTH))
    assert lazy.allocated_peak == predicted(make=lambda: nn.Linear(WIDTH, WIDTH)).allocated_peak


def test_the_trace_names_categories_modules_and_lines():
    trace = predicted(optimizer=torch.optim.Adam).trace
    weights = 4 * 4 * WIDTH * (WIDTH + 1)
    assert (trace.breakdown["parameters"], trace.breakdown["optimizer state"]) == (weights, 2 * weights)
    saved = [one for one in trace.at_peak if one.category == "activations" and one.module]
    assert {one.module for one in saved} == {"0.1", "1.1", "2.1", "3.1"}
    assert {(one.size, one.line.file) for one in saved} == {(ACTIVATION, __file__)}
    assert [phase.name for phase in trace.phases] == ["forward", "backward", "optimizer"] * 2


def test_an_average_of_the_weights_counts_as_parameters():
    def build():
        model, step, _ = wide(lambda weights: None)
        average = torch.optim.swa_utils.AveragedModel(model)
        return model, lambda: (average.update_parameters(model), step())[1], None

    assert predict_memory(build).trace.breakdown["parameters"] == 2 * 24 * 16 * MIB


def test_the_whole_need_is_given_when_it_does_not_fit():
    roomy = predict_memory(partial(wide, torch.optim.Adam))
    tight = predict_memory(partial(wide, torch.optim.Adam), Gpu("1 GiB", (7, 5)))
    assert roomy.fits and not tight.fits and tight.allocated_peak == roomy.allocated_peak


def test_the_context_counts_against_the_card():
    need = predicted().reserved_peak
    assert predict_memory(trained, Gpu(need, (7, 5), context=0)).fits
    assert not predict_memory(trained, Gpu(need, (7, 5), context="30 MiB")).fits


def test_a_mask_whose_values_are_known_gives_its_true_size():
    def build():
        model, labels = nn.Linear(8, 4).cuda(), torch.tensor([1, -100, 2, -100, 3]).cuda()

        def step():
            rows = model(torch.randn(5, 8).cuda())[labels != -100]
            shapes.append(rows.shape)
            return cross_entropy(rows, labels[labels != -100])

        return model, step, None

    shapes = []
    assert "depends on the data" in predict_memory(build).assumptions[0] and shapes == [(3, 4)] * 2
