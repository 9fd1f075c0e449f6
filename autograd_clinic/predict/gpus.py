"""The cards that a prediction can be made for."""

import re
from dataclasses import dataclass

from .._text import size_text
from ..fit.budget import read_budget

# CUDA's own share of a card, outside PyTorch's figures. It grows with the card, and with the
# kernels that a program loads. Only the T4's is measured.
_T4_CONTEXT, _ASSUMED_CONTEXT = "141 MiB", "512 MiB"


@dataclass(frozen=True, init=False)
class Gpu:
    """`memory` is the total that CUDA reports, in bytes or as text, and `capability` is as in `(8, 9)`."""

    memory: int
    capability: tuple[int, int]
    name: str
    context: int

    def __init__(
        self,
        memory: int | str,
        capability: tuple[int, int],
        name: str | None = None,
        context: int | str = _ASSUMED_CONTEXT,
    ) -> None:
        if not isinstance(capability, tuple | list) or list(map(type, capability)) != [int, int]:
            raise TypeError(f"capability is two whole numbers, such as (8, 9), not {capability!r}.")
        total = read_budget(memory, "GPU's memory")
        vars(self).update(
            memory=total, capability=tuple(capability), name=name or f"GPU of {size_text(total)}"
        )
        vars(self).update(context=context and read_budget(context, "context"))

    @property
    def usable(self) -> int:
        return max(0, self.memory - self.context)


# The totals are about those in PyTorch's out-of-memory messages. They vary a little with the driver.
CARDS = [
    Gpu("14.56 GiB", (7, 5), "T4", _T4_CONTEXT),
    Gpu("22.0 GiB", (8, 9), "L4"),
    Gpu("44.4 GiB", (8, 9), "L40S"),
    Gpu("22.0 GiB", (8, 6), "A10G"),
    Gpu("15.7 GiB", (7, 0), "V100 16GB"),
    Gpu("31.7 GiB", (7, 0), "V100 32GB"),
    Gpu("39.4 GiB", (8, 0), "A100 40GB"),
    Gpu("79.1 GiB", (8, 0), "A100 80GB"),
    Gpu("79.1 GiB", (9, 0), "H100"),
    Gpu("139.7 GiB", (9, 0), "H200"),
    Gpu("11.6 GiB", (8, 6), "RTX 3060"),
    Gpu("7.6 GiB", (8, 6), "RTX 3070"),
    Gpu("23.5 GiB", (8, 6), "RTX 3090"),
    Gpu("7.6 GiB", (8, 9), "RTX 4060"),
    Gpu("15.5 GiB", (8, 9), "RTX 4080"),
    Gpu("23.5 GiB", (8, 9), "RTX 4090"),
    Gpu("31.3 GiB", (12, 0), "RTX 5090"),
]


def find_gpu(gpu: object) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    wanted = _plain(gpu) if isinstance(gpu, str) else None
    if card := next((card for card in CARDS if _plain(card.name) == wanted), None):
        return card
    near = [card.name for card in CARDS if wanted and _plain(card.name).startswith(wanted)]
    names = ", ".join(near or (card.name for card in CARDS))
    raise ValueError(
        f"{gpu!r} is no GPU that is known here. Choose from {names}, "
        'or describe yours as Gpu(memory="24 GiB", capability=(8, 9)).'
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|[\W_]", "", name.lower())
