"""Small files of random pixels in each of CIFAR-10's layouts, written without the code under test."""

import io
import pickle
import struct
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

BATCHES = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]
TRAIN, TEST = "train-00000-of-00001.parquet", "test-00000-of-00001.parquet"
_rng = np.random.default_rng(0)
IMAGES = _rng.integers(256, size=(6, 8, 3, 32, 32), dtype=np.uint8)  # six batches of eight
LABELS = _rng.integers(10, size=(6, 8))


def assert_is_the_sample(data):
    assert data.source == "cifar10"
    for split, batches in ((data.train, slice(5)), (data.test, slice(5, 6))):
        np.testing.assert_array_equal(split.images.numpy(), np.concatenate(IMAGES[batches]), strict=True)
        np.testing.assert_array_equal(split.labels.numpy(), np.concatenate(LABELS[batches]), strict=True)


def binary_batch(images, labels):
    return b"".join(bytes([label]) + image.tobytes() for image, label in zip(images, labels, strict=True))


def python3_batch(images, labels, protocol=4):
    return pickle.dumps({b"data": images.reshape(len(images), -1), b"labels": labels.tolist()}, protocol)


def python2_batch(images, labels):
    """The opcodes that Python 2 writes under protocol 2, where text and pixels are both byte strings."""

    def string(content):
        if len(content) < 256:
            return pickle.SHORT_BINSTRING + bytes([len(content)]) + content
        return pickle.BINSTRING + struct.pack("<i", len(content)) + content

    def integers(*values):
        return b"".join(pickle.BININT + struct.pack("<i", value) for value in values)

    dtype = b"cnumpy\ndtype\n" + string(b"u1") + integers(0, 1) + b"\x87R"
    dtype += b"(" + integers(3) + string(b"|") + b"NNN" + integers(-1, -1, 0) + b"tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
    array += integers(0) + b"\x85" + string(b"b") + b"\x87R"
    array += b"(" + integers(1, len(images), 3072) + b"\x86" + dtype + b"\x89"
    array += string(images.tobytes()) + b"tb"
    entries = string(b"data") + array + string(b"labels") + b"](" + integers(*labels) + b"e"
    return b"\x80\x02}(" + entries + string(b"batch_label") + string(b"a batch") + b"u."


def parquet_file(images, labels, columns=("img", "label")):
    cells = []
    for image in images:
        png = io.BytesIO()
        Image.fromarray(image.transpose(1, 2, 0)).save(png, "PNG")
        cells.append({"bytes": png.getvalue(), "path": None})
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([cells, labels], names=columns), file)
    return file.getvalue()


def batch_files(encode, folder="cifar-10-batches-py", suffix=""):
    return {f"{folder}/{name}{suffix}": encode(IMAGES[n], LABELS[n]) for n, name in enumerate(BATCHES)}


def archive(files, mode="w:gz"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name in sorted(files, reverse=True):  # the real archives are not in order either
            member = tarfile.TarInfo(name)
            member.size = len(files[name])
            tar.addfile(member, io.BytesIO(files[name]))
    return file.getvalue()


def write(folder, files):
    """Write {relative path: content} under `folder`, and return the first file's path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / next(iter(files))


LAYOUTS = {
    "binary": batch_files(binary_batch, "cifar-10-batches-bin", ".bin"),
    "python2": batch_files(python2_batch),
    "python3": batch_files(python3_batch),
    "parquet": {
        f"plain_text/{TRAIN}": parquet_file(np.concatenate(IMAGES[:5]), LABELS[:5].ravel()),
        f"plain_text/{TEST}": parquet_file(IMAGES[5], LABELS[5]),
    },
}
LAYOUTS["binary.tar.gz"] = {"archives/cifar-10-binary.tar.gz": archive(LAYOUTS["binary"])}
LAYOUTS["python.tar.gz"] = {"archives/cifar-10-python.tar.gz": archive(LAYOUTS["python2"])}
LAYOUTS["python.tar"] = {"archives/cifar-10-python.tar": archive(LAYOUTS["python2"], "w")}
LAYOUTS["keras"] = {"datasets/cifar-10-batches-py.tar.gz": archive(LAYOUTS["python2"])}
