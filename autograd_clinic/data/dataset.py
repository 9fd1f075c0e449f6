"""Images in memory, and batches cut straight from them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """`images` (uint8, N x 3 x 32 x 32) and their `labels` (int64, N)."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split of {len(self):,} images"

    def head(self, n: int) -> "Split":
        """The first `n` images, or all if there are fewer. Nothing is copied."""
        n = _whole_number("n", n, least=1)
        return Split(self.images[:n], self.labels[:n])

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        steps: int | None = None,
        drop_last: bool = False,
        device: torch.device | str | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over (images, labels), with the images as float32 in [-1, 1].

        `steps=None` gives one epoch. A number gives exactly that many batches, with a new shuffle for
        each epoch. An epoch's last batch may be short; `drop_last` leaves it out. The order depends on
        `seed` alone: PyTorch's global random state is neither read nor advanced.
        """
        batch_size = _whole_number("batch_size", batch_size, least=1)
        seed = _whole_number("seed", seed, least=0) % 2**64
        usable = len(self) - len(self) % batch_size if drop_last else len(self)
        if usable == 0:
            raise ValueError(
                f"{len(self):,} images make no batch of {batch_size:,} with drop_last={drop_last}. "
                "Use more images, a smaller batch_size or drop_last=False."
            )
        starts = range(0, usable, batch_size)
        steps = len(starts) if steps is None else _whole_number("steps", steps, least=0)
        target = self.images.device if device is None else _usable_device(device)
        generator = torch.Generator().manual_seed(seed)

        def endless() -> Iterator[tuple[Tensor, Tensor]]:
            while True:
                if shuffle:
                    order = torch.randperm(len(self), generator=generator, device="cpu")
                else:
                    order = torch.arange(len(self), device="cpu")
                order = order.to(self.images.device)
                for start in starts:
                    rows = order[start : start + batch_size]
                    # Pixels travel to the device as bytes, a quarter the size of floats.
                    pixels = self.images.index_select(0, rows).to(target)
                    yield pixels.float().div_(127.5).sub_(1), self.labels.index_select(0, rows).to(target)

        return itertools.islice(endless(), steps)


@dataclass(frozen=True, eq=False, repr=False)
class Cifar10:
    """A training and a test split. `source` tells the real images from the generated stand-in."""

    train: Split
    test: Split
    source: Literal["cifar10", "generated"] = "cifar10"
    classes: tuple[str, ...] = CLASSES
    note: str = ""  # for the stand-in: why it is used, and how to get the real data

    @property
    def label(self) -> str:
        """What to call this data in a figure's caption."""
        return "CIFAR-10" if self.source == "cifar10" else "generated stand-in, not CIFAR-10"

    def __repr__(self) -> str:
        name = self.label[0].upper() + self.label[1:]
        sizes = f"{len(self.train):,} training and {len(self.test):,} test images"
        return f"{name}: {sizes} in {len(self.classes)} classes.\n{self.note}".rstrip()


def _whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # the type varies with the backend and with how PyTorch was built
        raise ValueError(
            f"device={device!r} cannot be used on this machine. Pass 'cpu' or a device that PyTorch can see."
        ) from error
