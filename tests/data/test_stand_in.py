import pytest
import torch
from torch import nn

from autograd_clinic.data.stand_in import generate
from helpers.models import PyramidNet


@pytest.fixture(scope="module")
def data():
    return generate()


def accuracy_after_training(model, optimizer, data, batch_size, steps, seed):
    for images, labels in data.train.batches(batch_size, seed=seed, steps=steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = next(data.test.batches(500, shuffle=False))
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def test_it_has_the_shape_and_balance_of_cifar10(data):
    for split, count in ((data.train, 50_000), (data.test, 10_000)):
        assert (split.images.shape, split.images.dtype) == ((count, 3, 32, 32), torch.uint8)
        assert split.labels.dtype == torch.int64
        assert split.labels.bincount().tolist() == [count // 10] * 10
    assert len(data.classes) == 10


def test_it_is_the_same_every_time_and_leaves_the_global_seed_alone(data):
    state = torch.manual_seed(123).get_state()
    again = generate()
    assert torch.equal(torch.get_rng_state(), state)
    for first, second in ((data.train, again.train), (data.test, again.test)):
        assert torch.equal(first.images, second.images)
        assert torch.equal(first.labels, second.labels)


def test_no_test_image_is_a_training_image(data):
    seen = {hash(image.tobytes()) for image in data.train.images.numpy()}
    assert not any(hash(image.tobytes()) in seen for image in data.test.images.numpy())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_trained_backbone_beats_a_trained_head_by_15_points(data, seed):
    def accuracy(head_only):
        torch.manual_seed(seed)
        model = PyramidNet().requires_grad_(not head_only)
        model.head.requires_grad_(True)
        return accuracy_after_training(model, torch.optim.Adam(model.parameters(), 3e-3), data, 32, 300, seed)

    assert accuracy(head_only=False) - accuracy(head_only=True) >= 0.15


@pytest.mark.slow
def test_lenet_learns_it_with_plain_sgd(data):
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.004, momentum=0.9)
    assert accuracy_after_training(model, optimizer, data, 16, 1000, seed=0) > 0.5
