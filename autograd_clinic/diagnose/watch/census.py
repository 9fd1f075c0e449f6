"""Tags each new tensor and graph node with the site and the step that made it. It keeps none alive."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from .piles import Pile, Tag
from .sites import Site

FEW_NUMBERS = 8  # a tensor with fewer elements counts as a logged number

# These share their input's memory, and are what a line calls when it puts a tensor aside.
_PUTS_ASIDE = frozenset({"detach", "data", "cpu", "numpy"})
_JOINS = frozenset({"cat", "concat", "concatenate", "vstack", "hstack"})


class Block(weakref.ref):  # type: ignore[type-arg]
    """The memory behind a tensor. `writer` last changed it in place."""

    __slots__ = ("size", "tag", "writer")
    size: int
    tag: Tag | None
    writer: Site | None


class Census:
    def __init__(self) -> None:
        self.step = self.turn = self.updates = 0  # a turn ends with each forward pass and each step
        self.blocks: dict[int, Block] = {}
        self.piles: dict[Pile, None] = {}  # those with anything alive, in the order of their last use
        self.in_backward = False
        self._running: list[Pile] = []
        self._key = object()
        self._sweep_at = 10_000

    def add(self, tensor: Tensor, source: object, name: str, site: Site) -> None:
        """`tensor` is the result of the operation `name`, whose first argument was `source`."""
        if tensor.requires_grad and not tensor.is_leaf:
            if (pile := site.graphs).closed:
                return
            tensor.grad_fn.metadata.setdefault(self._key, pile.current or self._new_tag(pile))  # type: ignore[union-attr]
            if len(pile.tags) < 3:  # its size matters only if graphs begin to pile up
                return
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if size < FEW_NUMBERS * tensor.itemsize:
            return
        pile = site.tensors
        block = self.blocks.get(id(storage))
        if block is not None and block() is storage:
            if name in _PUTS_ASIDE and block.size and (block.tag is None or block.tag.step >= self.step - 1):
                block.tag = pile.current or self._new_tag(pile)
            return
        if isinstance(source, Tensor):
            shared = tensor is source or tensor._base is not None or name in _PUTS_ASIDE
            fresh = name in _PUTS_ASIDE and (self.in_backward or not source.is_leaf)
            if shared and not fresh and source.untyped_storage() is storage:
                return  # older than the watch, like a batch of a data set
        elif name in _JOINS and isinstance(source, list | tuple):
            self._note_join(tensor, source, pile)
        block = self.blocks[id(storage)] = Block(storage)
        block.size, block.writer = size, None
        block.tag = None if name == "grad" or pile.closed else pile.current or self._new_tag(pile)
        if len(self.blocks) > self._sweep_at:
            self._sweep()

    def _note_join(self, joined: Tensor, parts: Iterable[Tensor], pile: Pile) -> None:
        for part in parts:
            tag = self.tensor_tag(part)
            if tag and tag.pile is pile and tag.step < self.step:
                pile.feeds_itself |= joined.numel() - part.numel() >= FEW_NUMBERS

    def written(self, tensor: Tensor, site: Site) -> None:
        storage = tensor.untyped_storage()
        block = self.block(tensor)
        if block is None:
            block = self.blocks[id(storage)] = Block(storage)
            block.size, block.tag = 0, None
        block.writer = site

    def block(self, tensor: Tensor) -> Block | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, ValueError):  # sparse or lazy
            return None
        block = self.blocks.get(id(storage))
        return block if block is not None and block() is storage else None

    def tensor_tag(self, tensor: Tensor) -> Tag | None:
        block = self.block(tensor)
        return None if block is None else block.tag

    def node_tag(self, node: Any) -> Tag | None:
        """A node without a tag, such as a view's, takes that of its input."""
        for _ in range(4):
            if node is None:
                break
            if tag := node.metadata.get(self._key):
                return tag
            node = next((parent for parent, _ in node.next_functions if parent is not None), None)
        return None

    def _new_tag(self, pile: Pile) -> Tag:
        pile.current = tag = Tag(pile, self.step, self.turn, self.updates)
        pile.tags.append(weakref.ref(tag))
        self._running.append(pile)
        self.piles.pop(pile, None)
        self.piles[pile] = None
        return tag

    def end_turn(self) -> None:
        for pile in self._running:
            pile.current = None
        self.turn += 1

    def end_step(self) -> list[Pile]:
        """Measures the piles, and returns those that have set a record."""
        self.end_turn()
        ran, self._running = set(self._running), []
        self._sweep()
        self.step += 1
        sizes = self.sizes() if any(pile.feeds_itself for pile in self.piles) else {}
        records = []
        for pile in list(self.piles):
            if pile.measure(self.step, self.updates, pile in ran, sizes.get(pile, 0)):
                records.append(pile)
            if pile.closed or not (pile.tags or pile.tall):
                del self.piles[pile]
        return records

    def _sweep(self) -> None:
        self.blocks = {
            key: block
            for key, block in self.blocks.items()
            if block() is not None and not (block.tag and block.tag.forgotten)
        }
        self._sweep_at = 2 * len(self.blocks) + 10_000

    def sizes(self, before: int | None = None) -> dict[Pile, int]:
        """The bytes alive in each pile, or only those made before a step."""
        sizes: dict[Pile, int] = {}
        for block in list(self.blocks.values()):
            if (tag := block.tag) and block() is not None and (before is None or tag.step < before):
                sizes[tag.pile] = sizes.get(tag.pile, 0) + block.size
        return sizes


def walk(nodes: Iterable[Any], most: int = 200_000) -> Iterator[Any]:
    """The graph nodes behind these, themselves included."""
    seen: set[Any] = set()
    waiting = list(nodes)
    while waiting and len(seen) < most:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]
