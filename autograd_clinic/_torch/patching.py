"""The one way in which an attribute of PyTorch, or of a user's object, is replaced for a while."""

import threading
from collections.abc import Iterator
from typing import Any

from .._interrupts import contextmanager

_ABSENT = object()
_lock = threading.RLock()
_layers: dict[tuple[int, str], list[list[object]]] = {}  # for each attribute: its original, then each patch


@contextmanager
def patch(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute until the block ends. One that was only inherited is inherited again afterwards.

    Patches of one attribute may end in any order, as on two threads. If other code has replaced the attribute
    in the meantime, its value stays.
    """
    key, layer = (id(owner), name), [value]
    with _lock:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        _layers.setdefault(key, [[original]]).append(layer)
    try:
        yield
    finally:
        with _lock:
            was_showing = _layers[key][-1] is layer and vars(owner).get(name, _ABSENT) is value
            _layers[key] = [other for other in _layers[key] if other is not layer]
            (beneath,) = _layers[key][-1]
            if len(_layers[key]) == 1:
                del _layers[key]
            if was_showing and beneath is _ABSENT:
                delattr(owner, name)
            elif was_showing:
                setattr(owner, name, beneath)
