"""Packs a function for the ranks, with what they need to run it as the caller would."""

import linecache
import marshal
import os
import pickle
import sys
import time
from collections.abc import Callable
from io import BytesIO
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(fn: Callable[..., object], timeout: float | None, **settings: object) -> bytes:
    # A notebook's cells are no files. Their text goes along, so that tracebacks can quote it.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    return pickle.dumps(
        {
            "deadline": None if timeout is None else time.time() + timeout,
            "function": _pickled(fn),
            "cells": cells,
            "path": sys.path,
            "directory": os.getcwd(),
            **settings,
        }
    )


def _pickled(fn: Callable[..., object]) -> bytes:
    if not callable(fn):
        raise TypeError(f"Expected a function fn(rank, world_size), not {fn!r}. Pass it without calling it.")
    home = sys.modules.get(getattr(fn, "__module__", None) or "")
    whole = home is not None and home.__name__ != "__main__" and not _importable(home.__name__)
    try:
        if whole:
            cloudpickle.register_pickle_by_value(home)
        _Pickler(packed := BytesIO()).dump(fn)
        return packed.getvalue()
    except Exception as error:
        raise TypeError(
            f"The function cannot be sent to the ranks: {error}. It is copied with every variable that it "
            "mentions. Create files, locks, generators and widgets inside it, or leave them out."
        ) from error
    finally:
        if whole:
            cloudpickle.unregister_pickle_by_value(home)


def _importable(module: str) -> bool:
    """False for a module that was loaded by its path, as test runners do."""
    return any(finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path)
