"""Reading CIFAR-10's pickles without running code from them.

A pickle is a program that may call any function it names. Here the few names that NumPy arrays need
lead to passive records, and every other name is refused.
"""

import io
import pickle
from typing import Any

import numpy as np


def unpickle_batch(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The `data` and `labels` entries of one batch file, written by Python 2 or 3."""
    batch = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    entries = {_text(key): value for key, value in batch.items()} if isinstance(batch, dict) else {}
    if not {"data", "labels"} <= entries.keys():
        raise ValueError("it is not a dictionary with the entries 'data' and 'labels'")
    return np.asarray(_values(entries["data"])), np.asarray(_values(entries["labels"]))


class _Dtype:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.code, self.byte_order = _text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = _text(state[1])


class _Array:
    def __init__(self, *placeholders: object) -> None:
        """Most pickle protocols make an empty array first, then set its state."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, self.shape, self.dtype, self.fortran, self.content = state

    def build(self) -> np.ndarray:
        dtype = np.dtype(self.dtype.code).newbyteorder(self.dtype.byte_order)
        if dtype.kind not in "iu":
            raise ValueError(f"it holds {dtype.name} values where whole numbers belong")
        return np.frombuffer(self.content, dtype).reshape(self.shape, order="F" if self.fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", content))
    return array


_ALLOWED = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C"),
    "numpy.core.numeric._frombuffer": _from_buffer,
    # Python 3 spells bytes in these two ways under the protocols that Python 2 can read.
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}"
        known = _ALLOWED.get(wanted.replace("numpy._core.", "numpy.core."))
        if known is None:
            raise pickle.UnpicklingError(f"it asks to run {wanted!r}, which CIFAR-10 never does")
        return known


def _values(entry: Any) -> Any:
    """Only plain numbers go on to NumPy, which would obey an object's `__array_interface__`."""
    if isinstance(entry, int):
        return entry
    if isinstance(entry, list | tuple):
        return [_values(item) for item in entry]
    if isinstance(entry, _Array):
        return entry.build()
    raise ValueError(f"it holds {type(entry).__name__} values where whole numbers belong")


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value
