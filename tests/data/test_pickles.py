import os
import pickle

import numpy as np
import pytest
from data.cifar_files import IMAGES, LABELS, LAYOUTS, assert_is_the_sample, batch_files, write

from autograd_clinic.data import DataError, load_cifar10

FIRST = "cifar-10-batches-py/data_batch_1"


@pytest.mark.filterwarnings("ignore:numpy.core", "ignore:dtype")
def test_the_python2_sample_is_what_the_standard_library_takes_for_a_python2_pickle():
    batch = pickle.loads(LAYOUTS["python2"][FIRST], encoding="bytes")
    assert np.array_equal(batch[b"data"], IMAGES[0].reshape(-1, 3072))
    assert batch[b"labels"] == LABELS[0].tolist()
    with pytest.raises(UnicodeDecodeError):
        pickle.loads(LAYOUTS["python2"][FIRST])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "store",
    [np.ndarray.tolist, list, lambda labels: tuple(labels.tolist()), lambda labels: labels.astype(">i4")],
    ids=["integers", "numpy scalars", "tuple", "big-endian array"],
)
def test_batches_saved_again_by_python3(root, protocol, order, store):
    def encode(images, labels):
        pixels = np.asarray(images.reshape(-1, 3072), order=order)
        return pickle.dumps({"data": pixels, "labels": store(labels), "batch_label": b""}, protocol)

    write(root, batch_files(encode))
    assert_is_the_sample(load_cifar10(root))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: np.array([x])], ids=["bare", "inside an array"])
def test_a_pickle_that_would_run_code_is_refused(root, wrap):
    trace = root / "it ran"
    content = pickle.dumps({"data": wrap(MakesFolder(trace)), "labels": [0]})
    write(root, LAYOUTS["python3"] | {FIRST: content})
    with pytest.raises(DataError, match=r"data_batch_1: it asks to run '\w+\.mkdir'"):
        load_cifar10(root)
    assert not trace.exists()
    pickle.loads(content)  # the ordinary reader does run it
    assert trace.exists()


@pytest.mark.parametrize("entry", [np.dtype, {"a": 1}, None, ["cat"]])
def test_only_numbers_and_arrays_reach_numpy(root, entry):
    write(root, LAYOUTS["python3"] | {FIRST: pickle.dumps({"data": entry, "labels": [0]})})
    with pytest.raises(DataError, match="where whole numbers belong"):
        load_cifar10(root)


def test_converted_line_ends_give_a_readable_message(root):
    write(root, LAYOUTS["python2"] | {FIRST: LAYOUTS["python2"][FIRST].replace(b"\n", b"\r\n")})
    with pytest.raises(DataError, match="data_batch_1") as error:
        load_cifar10(root)
    assert str(error.value).isprintable()
