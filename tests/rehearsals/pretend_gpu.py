"""Rehearses one side of CUDA on the CPU: tensors must be on the right device. It is not a run on a GPU.

    with pretend_gpu() as record:
        torch.ones(2, device=GPU) + torch.ones(2)
    print(record.faults)

`cpu:1` stands for the GPU, and `lesson_device()` returns it. PyTorch forgets a CPU tensor's index, so a
function mode writes each tensor's place on its storage, and records the calls that CUDA would refuse.

It does not see inside backward, where PyTorch turns the mode off. A tensor that it did not see being made
has no known place, and is never blamed. `device.type` is still "cpu", so branches for CUDA do not run.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from helpers._device import lesson_device

CPU, GPU = torch.device("cpu"), torch.device("cpu", 1)
TORCH_FOLDER = Path(torch.__file__).parent
# These copy between devices, read only a shape, or take tensors that need not meet. `__set__` is `.data =`.
MAY_MIX = {"to", "type_as", "copy_", "__set__", "_has_compatible_shallow_copy_type"}
MAY_MIX |= {"view_as", "expand_as", "reshape_as", "backward", "grad"}


def place_of(tensor):
    """CPU, GPU, or None if it is not known."""
    return getattr(_storage(tensor), "pretend_place", None)


def _set_place(tensor, place):
    if place is not None and (storage := _storage(tensor)) is not None:
        vars(storage).setdefault("pretend_place", place)


def _storage(tensor):
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
        return None


def _flatten(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flatten(value)
        else:
            yield value


class PretendGpu(TorchFunctionMode):
    """`faults` counts each refused call, by its description. `gpu_calls` shows that the GPU was in use."""

    def __init__(self):
        super().__init__()
        self.faults, self.gpu_calls = Counter(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return self.read_attribute(func, args[0])
        with torch._C.DisableTorchFunction():
            given = list(_flatten([*args, *kwargs.values()]))
            # CUDA accepts a CPU scalar anywhere.
            places = {place_of(t) for t in given if isinstance(t, Tensor) and (t.dim() or place_of(t) == GPU)}
            target = _result_place(name, args, kwargs, given, places)
            self.gpu_calls += target == GPU
            if fault := _refusal(name, args, given, places, target):
                self.faults[f"{name} {fault}, at {_calling_line()}"] += 1
        if name == "to":  # to the real CPU, so that PyTorch copies only for a new dtype
            args = [CPU if _is_gpu(value) else value for value in args]
            kwargs = {key: CPU if _is_gpu(value) else value for key, value in kwargs.items()}
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if target == GPU and ("out of bounds" in str(error) or "Class values" in str(error)):
                self.faults[f"{name} triggers a device-side assert, at {_calling_line()}"] += 1
            raise
        with torch._C.DisableTorchFunction():
            if name in ("to", "cpu", "type_as") and target is not None and place_of(result) != target:
                result = result.clone() if result is args[0] else result
            for value in _flatten([result]):
                if isinstance(value, Tensor):
                    _set_place(value, target)
        return result

    def read_attribute(self, getter, tensor):
        value, attribute = getter(tensor), getattr(getter.__self__, "__name__", "")
        with torch._C.DisableTorchFunction():
            if attribute == "device" and place_of(tensor) == GPU:
                return GPU
            if attribute == "grad" and value is not None:
                _set_place(value, place_of(tensor))
        return value


def _is_gpu(value):
    return isinstance(value, torch.device | str) and str(value) == str(GPU)


def _result_place(name, args, kwargs, given, places):
    if any(map(_is_gpu, given)):
        return GPU
    if name == "cpu" or kwargs.get("device") is not None:
        return CPU
    if name in ("to", "type_as") and len(args) > 1:
        if isinstance(args[1], Tensor):
            return place_of(args[1])
        if isinstance(args[1], torch.device | str):
            return CPU
    if GPU in places:
        return GPU
    unknown = any(isinstance(value, Tensor) and place_of(value) is None for value in given)
    return None if unknown else CPU


def _refusal(name, args, given, places, target):
    """Why CUDA would refuse this call, if it would."""
    if name in ("__getitem__", "__setitem__") and place_of(args[0]) == GPU:
        return None  # the indices may be on the CPU
    if {CPU, GPU} <= places and name not in MAY_MIX:
        return "mixes devices"
    if target == GPU and name in ("numpy", "__array__"):
        return "reads a GPU tensor"
    if target == GPU and any(isinstance(value, torch.Generator) for value in given):
        return "uses a CPU generator"
    return None


def _calling_line():
    for frame in reversed(traceback.extract_stack()):
        inside = frame.filename == __file__ or Path(frame.filename).is_relative_to(TORCH_FOLDER)
        if not inside and frame.name != "__torch_function__":
            return f"{frame.filename}:{frame.lineno}: {frame.line}"
    return "no known line"


@contextmanager
def pretend_gpu():
    with pytest.MonkeyPatch.context() as patches, PretendGpu() as record:
        # Many modules have imported the function by name, so it is its body that changes.
        patches.setattr(lesson_device, "__code__", (lambda: torch.device("cpu", 1)).__code__)
        yield record
