import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autograd_clinic.data import Split


def numbered(count):
    """A split whose labels are the row numbers, so that a batch shows where it came from."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8, generator=generator)
    return Split(images, torch.arange(count))


def rows(batches):
    return [labels.tolist() for _, labels in batches]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(1, 30), st.integers(1, 35), st.integers(0, 2**70), st.booleans(), st.booleans())
def test_each_epoch_deals_every_image_once_with_its_label(count, size, seed, shuffle, drop_last):
    assume(size <= count or not drop_last)
    split = numbered(count)
    options = {"seed": seed, "shuffle": shuffle, "drop_last": drop_last}
    sizes = [len(batch) for batch in torch.utils.data.BatchSampler(range(count), size, drop_last)]
    batches = list(split.batches(size, steps=2 * len(sizes) + 1, **options))

    assert [len(labels) for _, labels in batches] == sizes + sizes + sizes[:1]
    assert rows(split.batches(size, **options)) == rows(batches[: len(sizes)])
    for epoch in (batches[: len(sizes)], batches[len(sizes) : -1]):
        order = torch.cat([labels for _, labels in epoch]).tolist()
        assert len(set(order)) == len(order)
        assert shuffle or order == list(range(len(order)))
    for images, labels in batches:
        torch.testing.assert_close(images, (split.images[labels] / 255 - 0.5) / 0.5)


def test_the_order_changes_with_the_seed_and_the_epoch():
    split = numbered(50)
    orders = rows(split.batches(50, seed=0, steps=2)) + rows(split.batches(50, seed=1)) + [list(range(50))]
    assert len(set(map(tuple, orders))) == 4


def test_the_global_seed_is_neither_read_nor_advanced():
    split = numbered(50)
    first = rows(split.batches(7))
    state = torch.manual_seed(99).get_state()
    assert rows(split.batches(7)) == first
    assert torch.equal(torch.get_rng_state(), state)


def test_changing_a_batch_leaves_the_data_alone():
    split = numbered(4)
    for tensor in next(split.batches(4, shuffle=False)):
        tensor.zero_()
    assert torch.equal(split.images, numbered(4).images)
    assert split.labels.tolist() == [0, 1, 2, 3]


def test_batches_arrive_on_the_device_in_the_same_order(device):
    split = numbered(10)
    for moved, plain in zip(split.batches(4, device=device), split.batches(4), strict=True):
        assert {tensor.device.type for tensor in moved} == {device.type}
        torch.testing.assert_close(moved, plain, check_device=False)


def test_head_is_a_view_of_the_first_images():
    split = numbered(10)
    assert split.head(3).labels.tolist() == [0, 1, 2]
    assert split.head(3).images.data_ptr() == split.images.data_ptr()
    assert len(split.head(99)) == 10
    with pytest.raises(ValueError, match="at least 1"):
        split.head(-1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be a whole number"),
        ({"batch_size": 11, "drop_last": True}, ValueError, "make no batch"),
        ({"batch_size": 2, "steps": -1}, ValueError, "steps must be at least 0"),
        ({"batch_size": 2, "seed": None}, TypeError, "seed must be a whole number"),
        ({"batch_size": 2, "device": "gpu"}, ValueError, "device='gpu' cannot be used"),
    ],
)
def test_bad_arguments_fail_at_the_call(options, error, message):
    with pytest.raises(error, match=message):
        numbered(10).batches(**options)
