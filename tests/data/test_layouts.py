import pytest
from data.cifar_files import (
    IMAGES,
    LABELS,
    LAYOUTS,
    TEST,
    TRAIN,
    archive,
    assert_is_the_sample,
    parquet_file,
    write,
)

from autograd_clinic.data import DataError, load_cifar10


@pytest.mark.parametrize("given", ["folder", "parent"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tensors_and_is_left_as_it_was(root, layout, given, capsys):
    file = write(root, LAYOUTS[layout])
    before = sorted(root.rglob("*"))
    assert_is_the_sample(load_cifar10(file.parent if given == "folder" else str(root)))
    assert sorted(root.rglob("*")) == before
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("layout", ["binary", "python2", "parquet"])
@pytest.mark.parametrize("folder", ["CIFAR10", "my copy"])
def test_the_parent_of_a_clone_or_of_an_unpacked_download(root, layout, folder):
    write(root / folder, LAYOUTS[layout])
    assert_is_the_sample(load_cifar10(root))


def test_a_hugging_face_cache(root):
    write(root / "datasets--uoft-cs--cifar10/snapshots/0b27", LAYOUTS["parquet"])
    assert_is_the_sample(load_cifar10(root))


def test_an_archive_named_directly_may_have_any_name_and_extra_members(root):
    extras = {"cifar-10-batches-py/._data_batch_1": b"macOS", "../readme.html": b"<html>"}
    file = write(root, {"download (1).tgz": archive(LAYOUTS["python2"] | extras)})
    assert_is_the_sample(load_cifar10(file))
    assert not (root.parent / "readme.html").exists()


def test_an_archive_serves_when_unpacking_it_was_interrupted(root):
    write(root, dict(list(LAYOUTS["python2"].items())[:2]) | LAYOUTS["python.tar.gz"])
    assert_is_the_sample(load_cifar10(root))


@pytest.mark.parametrize("folder", ["cifar100", "a/plain_text"])
def test_parquet_files_of_another_data_set_are_passed_over(root, folder):
    other = parquet_file(IMAGES[0], LABELS[0], columns=("img", "fine_label"))
    write(root / folder, {TRAIN: other, TEST: other})
    with pytest.raises(DataError, match="There is no CIFAR-10"):
        load_cifar10(root)
    write(root, LAYOUTS["parquet"])
    assert_is_the_sample(load_cifar10(root))


def test_the_description_holds_no_path(root):
    write(root, LAYOUTS["binary"])
    data = load_cifar10(root)
    assert repr(data) == "CIFAR-10: 40 training and 8 test images in 10 classes."
    assert (data.label, data.classes[0], data.classes[9]) == ("CIFAR-10", "airplane", "truck")
