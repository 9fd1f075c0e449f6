"""Remembers the state of random generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._torch.thread_state import unobserved

Undo = Callable[[], object]


def remember_global_generators() -> list[Undo]:
    generator = torch.default_generator.clone_state()  # its state as a tensor would count towards a peak
    undo: list[Undo] = [
        lambda: torch.set_rng_state(generator.get_state()),
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state(legacy=False)),
    ]
    if torch.cuda.is_initialized():
        undo.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    return undo


def remember_generator(value: Any) -> Undo | None:
    """None for anything that is no generator."""
    kind = type(value)  # `isinstance` would run the code of a proxy
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if kind is random.Random:
        return partial(value.setstate, value.getstate())
    if issubclass(kind, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


@unobserved
def global_states() -> dict[str, int]:
    """For each global source of random numbers, a number that changes when it is drawn from."""
    numpy_state: Any = np.random.get_state()
    return {
        "PyTorch": hash((torch.get_rng_state().numpy().tobytes(), *gpu_states().values())),
        "Python's `random`": hash(random.getstate()[1]),
        "`numpy.random`": hash((numpy_state[1].tobytes(), *numpy_state[2:])),
    }


@unobserved
def gpu_states() -> dict[str, int]:
    """The same for each GPU's generator, by the name of its device."""
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {f"cuda:{index}": hash(state.numpy().tobytes()) for index, state in enumerate(states)}
