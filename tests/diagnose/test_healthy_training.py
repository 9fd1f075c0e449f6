"""Loops that are unusual but right. None may draw a finding, or leave anything unchecked."""

import copy
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from diagnose.training_loops import batches, mlp, train, update, watched
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import helpers

pytestmark = pytest.mark.filterwarnings("ignore")
LOOPS = []


def healthy(loop):
    LOOPS.append(loop)
    return loop


@healthy
def wasserstein_gan_with_a_penalty():
    generator, critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8)), mlp()
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    for turn, (x, _) in enumerate(batches(40)):
        fake = generator(torch.randn(8, 4)).detach()
        mixed = ((x + fake) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        update(for_critic, critic(fake).mean() - critic(x).mean() + (slope.norm(dim=1) - 1).square().mean())
        if turn % 3 == 2:
            update(for_generator, -critic(generator(torch.randn(8, 4))).mean())


@healthy
def gan_that_freezes_each_side_in_turn():
    generator = nn.Linear(4, 8)
    critic = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    for x, _ in batches():
        critic.requires_grad_(False)
        update(for_generator, F.softplus(-critic(generator(torch.randn(8, 4)))).mean())
        critic.requires_grad_(True)
        critic.zero_grad()
        for sign, data in (-1, x), (1, generator(torch.randn(8, 4)).detach()):
            F.softplus(sign * critic(data)).mean().backward()
        for_critic.step()


@healthy
def gan_with_accumulation():
    generator, critic = nn.Linear(4, 8), mlp()
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    for _ in range(13):
        for_critic.zero_grad()
        for x, _ in batches(2):
            fake = generator(torch.randn(8, 4)).detach()
            ((F.softplus(-critic(x)).mean() + F.softplus(critic(fake)).mean()) / 2).backward()
        for_critic.step()
        for_generator.zero_grad()
        for _ in range(2):
            (F.softplus(-critic(generator(torch.randn(8, 4)))).mean() / 2).backward()
        for_generator.step()


@healthy
def mean_teacher_in_training_mode():
    student = mlp(nn.BatchNorm1d(16))
    teacher, optimizer = copy.deepcopy(student).requires_grad_(False), AdamW(student.parameters())
    for x, y in batches():
        update(optimizer, F.cross_entropy(student(x), y) + F.mse_loss(student(x + 0.1), teacher(x)))
        for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.01)


@healthy
def teacher_that_is_not_frozen_but_runs_under_no_grad():
    student, teacher = mlp(), mlp()
    optimizer = AdamW(student.parameters())
    for x, _ in batches():
        with torch.no_grad():
            target = teacher(x)
        update(optimizer, F.mse_loss(student(x), target))
        for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            mean.data.mul_(0.99).add_(weight.data, alpha=0.01)


@healthy
def teacher_inside_the_model():
    model = nn.ModuleDict({"online": mlp(), "target": mlp()})
    optimizer = Adam(model["online"].parameters())
    for step, (x, _) in enumerate(batches()):
        update(optimizer, F.mse_loss(model["online"](x), model["target"](x).detach()))
        if step % 5 == 4:
            model["target"].load_state_dict(model["online"].state_dict())


@healthy
def averaged_model_with_accumulation():
    model = mlp()
    optimizer = AdamW(model.parameters())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    for step, (x, y) in enumerate(batches(42), 1):
        (F.cross_entropy(model(x), y) / 3).backward()
        if step % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            model.zero_grad(set_to_none=False)
            scheduler.step()
            average.update_parameters(model)


@healthy
def unfreezing_with_all_in_the_optimizer():
    model = mlp()
    optimizer = AdamW(model.parameters())
    model[0].requires_grad_(False)
    train(model, optimizer, 10)
    model.requires_grad_(True)
    train(model, optimizer, 10)


@healthy
def a_new_optimizer_for_each_stage():
    model = mlp()
    model[0].requires_grad_(False)
    train(model, Adam(model[-1].parameters()), 5)
    model.requires_grad_(True)
    train(model, SGD(model.parameters(), 0.01), 14)


@healthy
def freezing_later():
    model = mlp()
    optimizer = AdamW(model.parameters())
    train(model, optimizer, 4)
    model[0].requires_grad_(False)
    train(model, optimizer, 10)


@healthy
def a_model_for_each_fold():
    for _ in range(4):
        train(mlp(), count=5)


@healthy
def closure():
    model, (x, y) = mlp(), next(batches(size=64))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def evaluate():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(13):
        optimizer.step(evaluate)


@healthy
def sharpness_aware_steps():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.05)

    def fill(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    for x, y in batches():
        fill(x, y)
        moves = [0.05 * parameter.grad.sign() for parameter in model.parameters()]
        torch._foreach_add_([parameter.data for parameter in model.parameters()], moves)
        fill(x, y)
        torch._foreach_sub_([parameter.data for parameter in model.parameters()], moves)
        optimizer.step()


@healthy
def adversarial_examples_by_backward():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.05)
    for x, y in batches():
        change = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            F.cross_entropy(model(x + change), y).backward()
            change.data += 0.01 * change.grad.sign()
            change.grad.zero_()
        update(optimizer, F.cross_entropy(model(x + change.detach()), y))


@healthy
def long_warm_up_from_zero():
    for dtype in torch.float32, torch.bfloat16:
        model = mlp().to(dtype)
        optimizer = AdamW(model.parameters(), 1e-3)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step / 100_000)
        for x, y in batches(6):
            update(optimizer, F.cross_entropy(model(x.to(dtype)), y))
            scheduler.step()


@healthy
def warm_up_by_hand():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.0)
    for step, (x, y) in enumerate(batches()):
        optimizer.param_groups[0]["lr"] = 0.01 * step / 5000
        update(optimizer, F.cross_entropy(model(x), y))


@healthy
def scaler_that_skips_many_steps_with_accumulation():
    model = mlp()
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=2.0**32)
    for step, (x, y) in enumerate(batches(64), 1):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y) / 2
        scaler.scale(loss).backward()
        if step % 2 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@healthy
def bad_batches_are_skipped():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate(batches(20)):
        optimizer.zero_grad()
        F.cross_entropy(model(x / (step % 5 != 2)), y).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


@healthy
def terms_whose_coefficient_is_one_over_the_window():
    model = mlp()
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        for x, y in batches(4):
            out = model(x)
            ((F.cross_entropy(out, y) + 0.25 * out.square().mean() + 4 * out.abs().mean()) / 4).backward()
        optimizer.step()


@healthy
def two_terms_averaged_in_a_window_of_two():
    model = mlp()
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        for x, y in batches(2):
            loss = (F.cross_entropy(model(x), y) + F.cross_entropy(model(-x), y)) / 2
            (loss / 2).backward()
        optimizer.step()


@healthy
def one_backward_for_each_term():
    model = mlp()
    optimizer = Adam(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        out = model(x)
        for term in F.cross_entropy(out, y), out[:2].square().mean(), out.abs().mean():
            term.backward(retain_graph=True)
        optimizer.step()


@healthy
def one_backward_for_each_kind_of_loss():
    model = mlp()
    optimizer = Adam(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        for loss_of, target in (F.cross_entropy, y), (F.mse_loss, x[:, :3]):
            loss_of(model(x), target).backward()
        optimizer.step()


@healthy
def sums_divided_later():
    model = mlp()
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        for size in 3, 9, 5:
            x, y = next(batches(size=size))
            F.cross_entropy(model(x), y, reduction="sum").backward()
        for parameter in model.parameters():
            parameter.grad /= 17
        optimizer.step()


@healthy
def means_divided_later():
    model = mlp()
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        for x, y in batches(4):
            F.cross_entropy(model(x), y).backward()
        torch._foreach_div_([parameter.grad for parameter in model.parameters()], 4)
        optimizer.step()


@healthy
def means_weighted_by_their_share():
    model = mlp()
    optimizer = Adam(model.parameters())
    for x, y in batches(size=22):
        optimizer.zero_grad()
        for part, labels in zip(x.split(8), y.split(8), strict=True):
            (F.cross_entropy(model(part), labels) * len(part) / len(x)).backward()
        optimizer.step()


@healthy
def the_librarys_own_accumulation():
    model, summed = mlp(), nn.CrossEntropyLoss(reduction="sum")
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        parts = [next(batches(size=size)) for size in (2, 9, 30)]
        helpers.accumulate(model, parts, lambda part: (summed(model(part[0]), part[1]), len(part[1])))
        optimizer.step()


@healthy
def resting_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(8, 2), nn.ModuleList(nn.Linear(8, 3) for _ in range(6))

        def forward(self, x):
            weights, out = self.gate(x).softmax(1), x.new_zeros(len(x), 3)
            for number, expert in enumerate(self.experts):
                if (chosen := weights.argmax(1) == number).any():
                    out[chosen] = expert(x[chosen]) * weights[chosen, number, None]
            return out

    train(Mixture())


@healthy
def layers_dropped_at_random():
    model, chance = mlp(*(nn.Linear(16, 16) for _ in range(4))), random.Random(0)
    optimizer = AdamW(model.parameters())
    for x, y in batches():
        kept = [layer for n, layer in enumerate(model) if not 0 < n < 5 or chance.random() < 0.3]
        update(optimizer, F.cross_entropy(nn.Sequential(*kept)(x), y))


@healthy
def updates_by_hand():
    model = mlp()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None


@healthy
def updates_of_plain_tensors():
    weight = torch.zeros(8, 3, requires_grad=True)
    for x, y in batches():
        F.cross_entropy(x @ weight, y).backward()
        weight.data -= 0.1 * weight.grad
        weight.grad.zero_()


@healthy
def master_copies():
    model = mlp().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = Adam(masters, 0.01)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@healthy
def optimizer_steps_inside_backward():
    model = mlp()
    optimizers = {parameter: Adam([parameter]) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()


@healthy
def only_studying_gradients():
    model, norms = mlp().eval(), []
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        norms.append(model[0].weight.grad.norm().item())


@healthy
def optimizing_the_input():
    model, image = mlp().eval(), torch.randn(1, 8, requires_grad=True)
    optimizer = Adam([image], 0.1)
    for _ in range(14):
        update(optimizer, -model(image)[0, 0])


@healthy
def meta_learning():
    model = mlp()
    optimizer = Adam(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        for x, y in batches(3):
            weights = dict(model.named_parameters())
            slopes = torch.autograd.grad(F.cross_entropy(model(x), y), weights.values(), create_graph=True)
            adapted = {n: w - 0.1 * slope for (n, w), slope in zip(weights.items(), slopes, strict=True)}
            (F.cross_entropy(torch.func.functional_call(model, adapted, x), y) / 3).backward()
        optimizer.step()


@healthy
def adapters_that_start_at_zero():
    base, down, up = mlp().requires_grad_(False), nn.Linear(8, 2, bias=False), nn.Linear(2, 3, bias=False)
    nn.init.zeros_(up.weight)
    optimizer = AdamW([down.weight, up.weight])
    for x, y in batches():
        update(optimizer, F.cross_entropy(base(x) + up(down(x)), y))


@healthy
def sparse_embedding_with_padding():
    table, head = nn.Embedding(50, 8, padding_idx=0, sparse=True), mlp()
    optimizers = torch.optim.SparseAdam(table.parameters()), AdamW(head.parameters())
    for _, y in batches():
        for optimizer in optimizers:
            optimizer.zero_grad()
        F.cross_entropy(head(table(torch.randint(20, (8, 4))).mean(1)), y).backward()
        for optimizer in optimizers:
            optimizer.step()


@healthy
def masked_attention_with_checkpoints_and_dropout():
    layer, head = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 3)
    optimizer, mask = AdamW([*layer.parameters(), *head.parameters()]), torch.full((4, 4), -torch.inf).triu(1)
    for _, y in batches():
        with torch.autocast("cpu", torch.bfloat16):
            hidden = checkpoint(layer, torch.randn(8, 4, 8), mask, use_reentrant=False)
            loss = F.cross_entropy(head(hidden[:, -1]), y)
        update(optimizer, loss)


@healthy
def reentrant_checkpoints_that_are_linked():
    model = mlp(nn.Dropout(), nn.Linear(16, 16), nn.Dropout())
    optimizer = AdamW(model.parameters())
    for x, y in batches():
        out = checkpoint_sequential(model, 3, x.requires_grad_(), use_reentrant=True)
        update(optimizer, F.cross_entropy(out, y))


@healthy
def frozen_backbone_in_eval_mode_with_validation():
    backbone, head = mlp(nn.BatchNorm1d(16)).requires_grad_(False).eval(), nn.Linear(3, 3)
    optimizer = AdamW(head.parameters())
    for _ in range(3):
        train(nn.Sequential(backbone, head), optimizer, 5)
        with torch.inference_mode():
            assert len([head(backbone(x)) for x, _ in batches(5)]) == 5


@healthy
def rollouts_in_eval_mode_that_one_loss_uses():
    policy = mlp().eval()
    optimizer = Adam(policy.parameters())
    for _ in range(12):
        update(optimizer, -sum(policy(x).log_softmax(1)[:, 0].mean() for x, _ in batches(6)))


@healthy
def truncated_backpropagation():
    model, state = nn.GRU(8, 3), None
    optimizer = Adam(model.parameters())
    for x, y in batches():
        out, state = model(x, state)
        state = state.detach()
        update(optimizer, F.cross_entropy(out, y))


@healthy
def forward_called_directly_and_a_lazy_layer():
    model = nn.Sequential(nn.LazyLinear(16), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 3)))
    optimizer = Adam(model.parameters())
    for x, y in batches():
        update(optimizer, F.cross_entropy(model.forward(x), y))


@healthy
def pruned_weights_that_stay_at_zero():
    model = mlp()
    optimizer, mask = AdamW(model.parameters()), torch.rand(16, 8) > 0.5
    model[0].weight.data *= mask
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        model[0].weight.grad *= mask
        optimizer.step()


@healthy
def bfloat16_weights_at_a_rate_that_moves_them():
    model = mlp().bfloat16()
    optimizer = AdamW(model.parameters(), 3e-3)
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x.bfloat16()), y))


@healthy
def offloaded_activations():
    model = mlp()
    optimizer = AdamW(model.parameters())
    for x, y in batches():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float()):
            out = model(x)
        update(optimizer, F.cross_entropy(out, y))


@healthy
def complex_weights():
    model = nn.Linear(8, 3, dtype=torch.complex64)
    optimizer = Adam(model.parameters())
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x * 1j).abs(), y))


@healthy
def a_copy_and_an_optimizer_for_each_client():
    shared = mlp()
    for _ in range(24):
        local = copy.deepcopy(shared)
        train(local, Adam(local.parameters()), 1)
        shared.load_state_dict(local.state_dict())


@healthy
def an_ensemble_in_a_list():
    members = [(model, Adam(model.parameters())) for model in (mlp(), mlp(), mlp())]
    for _ in range(12):
        for model, optimizer in members:
            train(model, optimizer, 1)


@healthy
def gradients_clipped_for_each_sample():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
        for sample, label in zip(x, y, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(sample), label).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            torch._foreach_add_(totals, [parameter.grad for parameter in model.parameters()])
        for parameter, total in zip(model.parameters(), totals, strict=True):
            parameter.grad = total / len(x)
        optimizer.step()


@healthy
def last_layer_held_still_at_first():
    model = mlp()
    optimizer = AdamW(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        model[-1].weight.grad = None
        optimizer.step()


@healthy
def trunk_that_steps_less_often_than_its_head():
    model = mlp()
    for_trunk, for_head = Adam(model[0].parameters()), Adam(model[-1].parameters())
    for step, (x, y) in enumerate(batches(24), 1):
        F.cross_entropy(model(x), y).backward()
        for optimizer in [for_head, for_trunk][: 2 - step % 2]:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_no_false_alarm(loop, seed):
    torch.manual_seed(seed)
    report = watched(loop)
    assert report.ok, report


def test_replaced_models_and_optimizers_are_not_kept_alive():
    shared, alive = mlp(), weakref.WeakSet()
    with helpers.watch():
        for _ in range(30):
            local = copy.deepcopy(shared)
            train(local, optimizer := Adam(local.parameters()), 2)
            train(shared, other := Adam(shared.parameters()), 1)
            alive.update([local, optimizer, other, local[0].weight.untyped_storage()])
            gc.collect()
            assert len(alive) <= 10


def one_epoch(model, optimizer):
    scores = []
    for x, y in batches(20):
        update(optimizer, F.cross_entropy(out := model(x), y))
        scores.append(out.detach())


def test_predictions_that_are_collected_for_one_epoch_are_a_note():
    model = mlp()
    optimizer, forever = Adam(model.parameters()), []
    with helpers.watch(updates=12) as in_a_function:
        for _ in range(2):
            one_epoch(model, optimizer)
    with helpers.watch(updates=12) as in_a_loop:
        for _ in range(2):
            scores, labels = [], []
            for x, y in batches(20):
                update(optimizer, F.cross_entropy(out := model(x), y))
                scores.append(out.detach())
                labels.append(y)
    with helpers.watch(updates=12) as never_emptied:
        for _ in range(2):
            for x, y in batches(20):
                update(optimizer, F.cross_entropy(out := model(x), y))
                forever.append(out.detach())
    assert all(report.ok and "`scores`" in str(report.notes) for report in (in_a_function, in_a_loop))
    assert [finding.code for finding in never_emptied.findings] == ["memory-growth"]
