"""Remembers tensors' values on the CPU. Those that should not change are copied only before a write."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._interrupts import allow_interrupt
from .._torch.tensors import (
    declares_a_write,
    is_dense,
    is_view,
    set_version,
    storages,
    stored_parts,
    version_of,
)
from ..observe.nested import is_in_place, tensors_in

# A copy made at once is safe even from code that the observer cannot see, such as an extension. So the
# smallest constant tensors are copied at once too, for as long as that is cheap beside the rest.
_FREE_BYTES, _SHARE_OF_CONSTANT, _SHARE_OF_TRAINABLE = 2**18, 0.01, 0.25

_HAND_OUT_MEMORY = {"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"}
_WRITE_TO_ANY_ARGUMENT = ("batch_norm", "instance_norm", "fake_quant", "_fused_", "_amp_")


def written_by(function: Any, name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an operation may change, or may let other code change."""
    if (
        any(word in name for word in _WRITE_TO_ANY_ARGUMENT)
        or kwargs.get("max_norm") is not None  # an embedding rescales its rows
        or (getattr(function, "__module__", None) or "").startswith("torch.distributed")
        or declares_a_write(function)
    ):
        return tensors_in((args, kwargs))
    if is_in_place(name, kwargs) or name in _HAND_OUT_MEMORY:
        return tensors_in(args[:1] or kwargs)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


class Span:
    """The stretch of a storage that holds one tensor. Bytes have no NaN, no overlap and no version."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.start, self.end = 0, self.storage.nbytes()
        if is_dense(tensor):
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self.start = int(tensor.storage_offset()) * tensor.itemsize
            self.end = self.start + (last + 1) * tensor.itemsize if tensor.numel() else self.start
        self.copy: Tensor | None = None
        self.checksum: int | None = None  # of a span that has no copy yet

    def words(self) -> Tensor:
        """The memory itself, in the widest integers that fit. Empty while FSDP has freed the storage."""
        kinds = torch.int64, torch.int32, torch.int16, torch.uint8
        kind = next(k for k in kinds if self.start % k.itemsize == 0 and self.end % k.itemsize == 0)
        words = torch.empty(0, dtype=kind, device=self.storage.device)
        if self.start < self.end <= self.storage.nbytes():
            words.set_(self.storage, self.start // kind.itemsize, [(self.end - self.start) // kind.itemsize])  # type: ignore[call-overload]
        return words

    def sum(self) -> int:
        return int((words := self.words()).sum(dtype=words.dtype))

    def save(self) -> None:
        if self.copy is None and self.is_intact():
            self.copy = self.words().to("cpu", copy=True)

    def is_intact(self) -> bool:
        if self.copy is None:
            return self.checksum is None or self.checksum == self.sum()
        words = self.words()
        return len(words) != len(self.copy) or torch.equal(words.cpu(), self.copy)

    def put_back(self) -> None:
        if self.copy is not None and not self.is_intact():
            self.words().copy_(self.copy)


class SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, version_of(tensor)
        self.data = tensor.data if is_dense(tensor) or tensor.is_sparse else None
        self.requires_grad = tensor.requires_grad if tensor.is_leaf else None
        self.spans = [Span(part) for part in stored_parts(tensor)]
        self.size = sum(span.end - span.start for span in self.spans)

    @property
    def is_copied(self) -> bool:
        return all(span.copy is not None for span in self.spans)

    def is_unchanged(self) -> bool:
        """One that has no copy yet has met no write."""
        return self._is_in_place() and all(span.copy is None or span.is_intact() for span in self.spans)

    def original(self) -> Tensor:
        """A dense tensor's remembered values, on the CPU. Do not write to them."""
        assert self.data is not None
        if (copy := self.spans[0].copy) is None or not len(copy):
            return self.data.cpu()
        return self.data.new_empty(0, device="cpu").set_(
            copy.untyped_storage(), 0, self.data.shape, self.data.stride()
        )  # type: ignore[call-overload]

    def put_back(self) -> None:
        for span in self.spans:
            span.put_back()
        if self.data is not None and not self._is_in_place():
            self.tensor.data = self.data
        if self.requires_grad is not None and not self.tensor.is_leaf and not is_view(self.tensor):
            self.tensor.detach_()  # an in-place operation gave it a graph
        if self.requires_grad not in (None, self.tensor.requires_grad) and self.tensor.is_leaf:
            self.tensor.requires_grad_(bool(self.requires_grad))
        set_version(self.tensor, self.version)  # so a graph that the user already has stays valid

    def _is_in_place(self) -> bool:
        def place(tensor: Tensor) -> object:
            return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

        return self.data is not None and not self.data.is_sparse and place(self.tensor) == place(self.data)


class SavedTensors:
    def __init__(self) -> None:
        self.by_id: dict[int, SavedTensor] = {}
        self.uncopied: dict[int, list[Span]] = defaultdict(list)  # by the id of their storage
        self._allowance: float = _FREE_BYTES

    def add(self, tensors: Iterable[Tensor]) -> None:
        new = [SavedTensor(t) for t in {id(t): t for t in tensors if id(t) not in self.by_id}.values()]
        for saved in new:
            self._allowance += saved.size * (
                _SHARE_OF_TRAINABLE if saved.requires_grad else _SHARE_OF_CONSTANT
            )
        for saved in sorted(new, key=lambda saved: (isinstance(saved.tensor, nn.Parameter), saved.size)):
            allow_interrupt()
            is_cheap = not saved.requires_grad and saved.size <= self._allowance
            if is_cheap:
                self._allowance -= saved.size
            for span in saved.spans:
                if saved.requires_grad or is_cheap:
                    span.save()
                else:
                    span.checksum = span.sum()
                    self.uncopied[id(span.storage)].append(span)
            self.by_id[id(saved.tensor)] = saved

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for storage in (storage for tensor in tensors for storage in storages(tensor)):
            for span in self.uncopied.get(id(storage), ()):
                span.save()
            self.uncopied.pop(id(storage), None)

    def lost(self) -> list[Tensor]:
        """Tensors that something unseen has changed before they were copied."""
        uncopied = [saved for saved in self.by_id.values() if not saved.is_copied]
        return [saved.tensor for saved in uncopied if not all(span.is_intact() for span in saved.spans)]
