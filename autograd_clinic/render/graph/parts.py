"""Splits a model's parameters into the stages or layers that each get one box."""

from dataclasses import dataclass
from itertools import groupby

from .picture import Kind
from .survey import Leaf

_ENOUGH = 4
_TOO_MANY = 14


@dataclass(eq=False)
class Part:
    """The parameters whose dotted names start with `path`."""

    path: tuple[str, ...]
    leaves: list[Leaf]
    last: str = ""  # the last sibling, when this part stands for a run of them

    @property
    def name(self) -> str:
        return ".".join(self.path) + (f" … {self.last}" if self.last else "")

    @property
    def kinds(self) -> set[Kind]:
        return {leaf.kind for leaf in self.leaves}

    def children(self) -> list["Part"]:
        groups: dict[tuple[str, ...], list[Leaf]] = {}
        for leaf in self.leaves:
            groups.setdefault(tuple(leaf.name.split(".")[: len(self.path) + 1]), []).append(leaf)
        return [Part(path, leaves) for path, leaves in groups.items()]

    def has_submodules(self) -> bool:
        return any(leaf.name.count(".") > len(self.path) for leaf in self.leaves)

    def split(self) -> list["Part"]:
        """The submodules, if there are several."""
        part = self
        while part.has_submodules():
            if len(children := part.children()) > 1:
                return children
            part = children[0]
        return [self]

    def is_stack(self) -> bool:
        """Whether this is a numbered list of blocks, such as a transformer's layers."""
        return all(child.path[-1].isdigit() and child.has_submodules() for child in self.split())


def split_into_parts(parameters: list[Leaf]) -> list[Part]:
    parts = Part((), parameters).children()
    while len(parts) < _ENOUGH and len(finer := [piece for part in parts for piece in part.split()]) > len(
        parts
    ):
        parts = finer
    parts = [piece for part in parts for piece in (part.split() if part.is_stack() else [part])]
    while True:  # open a part that is only partly cut off, to show where
        finer = [
            piece for part in parts for piece in (part.split() if part.kinds > {Kind.CUT_OFF} else [part])
        ]
        if not len(parts) < len(finer) <= _TOO_MANY:
            break
        parts = finer
    return parts if len(parts) <= _TOO_MANY else _join_runs(parts)


def _join_runs(parts: list[Part]) -> list[Part]:
    """Joins neighbouring siblings whose names differ only by a number and whose state is the same."""
    joined = []
    for _, group in groupby(
        parts, lambda part: (part.path[:-1], part.path[-1].rstrip("0123456789"), part.kinds)
    ):
        run = list(group)
        leaves = [leaf for part in run for leaf in part.leaves]
        joined.append(Part(run[0].path, leaves, run[-1].path[-1] if len(run) > 1 else ""))
    return joined
