"""Each claim about the accumulation thread, against plain PyTorch."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from helpers import load_cifar10, track_memory
from helpers.models.lenet import LeNet
from helpers.scenarios.accumulation import Loop, Settings, failure_kind, second_update, train
from helpers.scenarios.gradients import gradient_error, gradients, same_gradients

CPU = torch.device("cpu")


def batch(n, device=CPU):
    return torch.randn(n, 3, 32, 32).to(device), torch.randint(10, (n,)).to(device)


def large_batch_gradients(net, images, labels):
    net = deepcopy(net)
    net.zero_grad()
    cross_entropy(net(images), labels).backward()
    return gradients(net)


def test_the_network_has_the_threads_size():
    assert sum(p.numel() for p in LeNet().parameters()) == 62_006


@pytest.mark.parametrize("reset", ["never", "slice"])
@pytest.mark.parametrize(
    ("retain_graph", "words"), [(False, "graph a second time"), (True, r"inplace operation.*\[84, 10\]")]
)
def test_an_attached_graph_fails_in_the_second_update(reset, retain_graph, words, device):
    loop = Loop(Settings("concatenate", reset=reset, retain_graph=retain_graph), device)
    loop.update(*batch(16, device))
    with pytest.raises(RuntimeError, match=words) as error:
        loop.update(*batch(16, device))
    assert failure_kind(error.value) == ("modified" if retain_graph else "freed")


def test_a_retained_graph_does_not_fail_without_the_optimizers_step():
    loop = Loop(Settings("concatenate", reset="never", retain_graph=True), CPU)
    loop.optimizer.step = lambda: None
    for _ in range(3):
        loop.update(*batch(16))
    assert loop.rows == 48 and loop.holds_history


def test_detaching_makes_the_nth_gradient_n_times_too_small():
    loop = Loop(Settings("concatenate", reset="detach"), CPU)
    for n in (1, 2, 3):
        images, labels = batch(16)
        right = large_batch_gradients(loop.net, images, labels)
        loop.update(images, labels)
        assert same_gradients({name: n * value for name, value in gradients(loop.net).items()}, right)


@pytest.mark.parametrize("method", ["large", "concatenate", "each"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_method_gives_the_large_batchs_gradient_and_loss(method, checkpointing):
    loop = Loop(Settings(method, checkpointing=checkpointing), CPU)
    for _ in range(2):
        images, labels = batch(16)
        right = large_batch_gradients(loop.net, images, labels)
        expected = cross_entropy(loop.net(images), labels).item()
        assert loop.update(images, labels) == pytest.approx(expected, rel=1e-5)
        assert same_gradients(gradients(loop.net), right)


def test_only_backward_for_each_micro_batch_saves_activations():
    activations, peaks = {}, {}
    for method in ("large", "concatenate", "each"):
        loop, given = Loop(Settings(method, steps=32), CPU), batch(128)
        with track_memory(loop.net) as trace:
            loop.update(*given)
        activations[method], peaks[method] = max(trace.timeline()[1]["activations"]), trace.peak
    assert activations["concatenate"] > 0.9 * activations["large"] > 20 * activations["each"]
    assert peaks["concatenate"] > 0.6 * peaks["large"] > 3 * peaks["each"]


def test_a_checkpoint_hides_the_second_error_but_not_the_bug():
    right = second_update(Settings(), CPU).gradients
    never, sliced = (
        second_update(Settings("concatenate", 4, 4, reset, True, True), CPU) for reset in ("never", "slice")
    )
    assert never.error is None and gradient_error(never.gradients, right) > 0.1
    assert sliced.holds_history and same_gradients(sliced.gradients, right)


@pytest.fixture(scope="module")
def images():
    return load_cifar10().train.head(16_000)


def test_the_methods_train_alike_and_the_threads_print_shows_a_quarter(images):
    large, *others = (
        list(train(Settings(m), 0.001, images, 50, CPU)) for m in ("large", "concatenate", "each")
    )
    assert all(losses == pytest.approx(large, abs=1e-3) for losses in others)
    assert sum(others[0]) / (4 * 50) == pytest.approx(math.log(10) / 4, rel=0.02)


@pytest.mark.slow
def test_linear_scaling_recovers_the_small_batch_and_the_advised_rates_do_not(images):
    def final_loss(steps, lr):
        losses = list(train(Settings("large", 4, steps), lr, images, 4000 // steps, CPU))
        return torch.tensor(losses).view(8, -1)[-1].mean().item()

    small, unscaled, scaled = final_loss(1, 0.001), final_loss(4, 0.001), final_loss(4, 0.004)
    assert abs(scaled - small) < 0.5 * (unscaled - small)
    assert final_loss(4, 0.05) > scaled and not final_loss(4, 0.1) < 1.5


@pytest.mark.parametrize("sizes", [[4, 4, 4, 4], [4, 4, 4, 2]])
def test_the_mean_of_means(sizes):
    net, (images, labels) = LeNet(), batch(sum(sizes))
    right = large_batch_gradients(net, images, labels)

    def error(weight):
        net.zero_grad()
        for x, y in zip(images.split(sizes), labels.split(sizes), strict=True):
            (cross_entropy(net(x), y) * weight(len(y))).backward()
        return gradient_error(gradients(net), right)

    assert error(lambda n: n / sum(sizes)) < 1e-5
    if sizes[-1] == 4:
        assert error(lambda n: 1) == pytest.approx(3, rel=1e-4) and error(lambda n: 1 / 4) < 1e-5
    else:
        assert error(lambda n: 1 / 4) > 0.1


@pytest.mark.parametrize("method", ["concatenate", "each"])
@pytest.mark.parametrize(
    ("norm", "equal"),
    [(nn.BatchNorm2d(6), False), (nn.BatchNorm2d(6).eval(), True), (nn.GroupNorm(2, 6), True)],
)
def test_only_batch_statistics_break_equality(method, norm, equal):
    loop, given = Loop(Settings(method), CPU), batch(16)
    loop.net.norm1 = deepcopy(norm)
    right = large_batch_gradients(loop.net, *given)
    loop.update(*given)
    error = gradient_error(gradients(loop.net), right)
    assert error < 1e-4 if equal else error > 0.02
