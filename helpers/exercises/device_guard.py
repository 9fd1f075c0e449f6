"""Keeps a wrong answer from a device-side assert, after which every CUDA call fails until Python restarts."""

import re
from typing import Any

import torch
from torch import Tensor

from autograd_clinic._torch.thread_state import no_dispatch_modes
from autograd_clinic.observe import Listener, Stop
from autograd_clinic.observe.nested import tensors_in

_CPU = torch.device("cpu")
_INDICES = (torch.int64, torch.int32)
_CHECK_FLOATS = {"binary_cross_entropy", "multinomial", "bernoulli"}  # that these are probabilities
_BAD_VALUE = re.compile("index|bound|range|between|class values|negative|probabilit", re.IGNORECASE)


class WouldAssert(Stop):
    """Its cause is the error that the same call raises on the CPU."""


class DeviceGuard(Listener):
    """Tries each call that takes indices or probabilities on CPU copies first."""

    hears_reruns = True

    def before_operation(self, function: Any, name: str, args: Any, kwargs: Any) -> None:
        if name in ("__get__", "__set__", "to", "backward", "grad"):
            return
        tensors = tensors_in((args, kwargs))
        risky = name in _CHECK_FLOATS or any(tensor.dtype in _INDICES for tensor in tensors)
        risky |= name in ("__getitem__", "__setitem__") and not isinstance(args[1], int | slice)
        if not risky or all(tensor.device == _CPU for tensor in tensors):
            return
        try:
            with torch.no_grad(), torch.random.fork_rng([]), no_dispatch_modes():
                function(*_on_cpu(args), **_on_cpu(kwargs))
        except Exception as error:  # any other is the real call's to raise, if it does
            if isinstance(error, IndexError | RuntimeError) and _BAD_VALUE.search(str(error)):
                raise WouldAssert(str(error)) from error


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value
