import pickle

import numpy as np
import pytest
from data.cifar_files import (
    IMAGES,
    LABELS,
    LAYOUTS,
    TRAIN,
    archive,
    binary_batch,
    parquet_file,
    python3_batch,
    write,
)

from autograd_clinic.data import DataError, load_cifar10, read


def complaint(root, path):
    with pytest.raises(DataError) as error:
        load_cifar10(root)
    assert str(path) in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_cut_anywhere_is_named_and_kept(root, layout):
    file = write(root, LAYOUTS[layout])
    content = file.read_bytes()
    end = len(content.rstrip(b"\0")) if layout == "python.tar" else len(content)  # tar pads with zeros
    for length in [0, 1, end - 1, *np.random.default_rng(0).integers(end, size=12)]:
        file.write_bytes(content[:length])
        assert "Replace it" in complaint(root, file)
        assert file.read_bytes() == content[:length]


@pytest.mark.parametrize("layout", ["binary.tar.gz", "python.tar.gz"])
def test_one_changed_bit_in_an_archive(root, layout):
    file = write(root, LAYOUTS[layout])
    content = file.read_bytes()
    for position in np.random.default_rng(0).integers(10, len(content), size=12):
        file.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        assert "Replace it" in complaint(root, file)


def test_a_binary_batch_cut_between_two_records(root, monkeypatch):
    monkeypatch.setattr(read, "FULL_BATCH", 8)
    file = write(root, LAYOUTS["binary"])
    file.write_bytes(file.read_bytes()[:-3073])
    assert "7 images instead of 8" in complaint(root, file)


@pytest.mark.parametrize("layout", ["binary", "python2", "parquet"])
def test_a_missing_file_is_named(root, layout):
    file = write(root, LAYOUTS[layout])
    file.unlink()
    assert f"lacks {file.name}" in complaint(root, file.parent)


def test_an_archive_that_lacks_a_batch(root):
    file = write(root, {"cifar-10-python.tar.gz": archive(dict(list(LAYOUTS["python2"].items())[:-1]))})
    assert "lacks test_batch" in complaint(root, file)


def test_one_file_of_a_set_given_as_root(root):
    file = write(root, LAYOUTS["parquet"])
    assert "Name the folder" in complaint(file, file)


WEB_PAGE = b"<!DOCTYPE html>\n<html><body>Please sign in</body></html>"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
WRONG_CONTENT = [
    ("binary", binary_batch(IMAGES[0], LABELS[0] + 10), "from 0 to 9"),
    ("python3", python3_batch(IMAGES[0], LABELS[0] - 10), "from 0 to 9"),
    ("python3", python3_batch(IMAGES[0], LABELS[0][:3]), "8 images but labels"),
    ("python3", python3_batch(IMAGES[0] / 255, LABELS[0]), "float64"),
    ("python3", python3_batch(IMAGES[0][:, :1], LABELS[0]), "shape (8, 1024)"),
    ("python3", pickle.dumps({"data": [], "fine_labels": []}), "'data' and 'labels'"),
    ("parquet", parquet_file(IMAGES[0][..., :28], LABELS[0]), "28 x 32"),
    ("parquet", parquet_file(IMAGES[0], [None] * 8), "from 0 to 9"),
    ("parquet", parquet_file(IMAGES[0], LABELS[0], ("image", "label")), "its columns are"),
    ("parquet", POINTER, "git lfs pull"),
    ("python.tar.gz", POINTER, "git lfs pull"),
    ("python.tar.gz", WEB_PAGE, "web page"),
    ("python.tar.gz", b"PK\x03\x04" + bytes(range(256)) * 4, "not a tar archive"),
]


@pytest.mark.parametrize(("layout", "content", "cause"), WRONG_CONTENT, ids=[c[2] for c in WRONG_CONTENT])
def test_wrong_content_is_explained(root, layout, content, cause):
    file = write(root, LAYOUTS[layout])
    file.write_bytes(content)
    assert cause in complaint(root, file)


def test_a_damaged_image_inside_a_parquet_file(root):
    file = write(root, LAYOUTS["parquet"])
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0xFF
    file.write_bytes(content)
    assert "row" in complaint(root, file.with_name(TRAIN))
