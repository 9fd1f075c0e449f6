"""Tells what piles up from what levels off, by counting the steps whose products are still alive."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .sites import Site

LEAST_STEPS = 6  # a shorter climb proves nothing
_MOST_STEPS = 64  # how many steps of one pile are followed singly


class Tag:
    """Shared by what one site makes in one forward pass. It lives as long as any of those things."""

    __slots__ = ("__weakref__", "forgotten", "pile", "step", "turn", "updates")

    def __init__(self, pile: "Pile", step: int, turn: int, updates: int) -> None:
        self.pile, self.step, self.turn, self.updates = pile, step, turn, updates
        self.forgotten = False


class Pile:
    """The tensors, or the graph nodes, that one site has made. Its `height` is in steps."""

    def __init__(self, site: "Site", of_graphs: bool) -> None:
        self.site, self.of_graphs = site, of_graphs
        self.current: Tag | None = None
        self.tags: list[weakref.ref[Tag]] = []
        self.height = self.record = 0
        self.span = self.updates = 0  # steps and optimizer updates that the record climb took
        self.idle = self.pause = 0  # steps since the last record, and the longest wait for one
        self.cleared_at = 0  # the greatest height from which it fell
        self.forgotten = 0
        self.closed = False  # its fate is known, so nothing more is tagged
        self.feeds_itself = False  # as in `kept = torch.cat([kept, new])`
        self.size = 0  # in bytes, if it feeds itself

    def alive(self) -> list[Tag]:
        tags = [tag for reference in self.tags if (tag := reference())]
        self.tags = [weakref.ref(tag) for tag in tags]
        return tags

    def measure(self, step: int, updates: int, ran: bool, size: int) -> bool:
        """Called at the end of a step. True if the pile has set a record."""
        oldest = self.tags[0]() if self.tags else None
        tags = self.alive()
        height = len({tag.step for tag in tags}) + self.forgotten
        if self.feeds_itself:
            height = self.height + (size > self.size) if size >= self.size else 1
            self.size = size
        if self.forgotten and oldest is None:  # a large buffer, but one that lets go
            self.closed, self.record = True, 0
        elif len(tags) > _MOST_STEPS and height > _MOST_STEPS:
            self._shrink(tags)
        if self.height >= 3 and height <= max(self.height // 2, 2):
            self.cleared_at = max(self.cleared_at, self.height)
        self.height = height
        if height > self.record and tags and not (self.closed and not self.of_graphs):
            self.pause = max(self.pause, self.idle) if self.record else 0
            self.record, self.idle = height, 0
            self.span, self.updates = max(step - tags[0].step, height), updates - tags[0].updates
            return True
        if not self.of_graphs:
            self.idle += 1
        elif self.cleared_at >= self.record and self.idle <= self.pause + 1:
            self.idle = 0  # it climbed until it was cleared
        elif ran:
            self.idle += 1
        return False

    def _shrink(self, tags: list[Tag]) -> None:
        """Keeps watch's own memory bounded. Of tensors, the oldest and the newest are followed."""
        if self.of_graphs:
            self.closed = True
            return
        middle = tags[len(tags) // 2].step
        for tag in tags:
            tag.forgotten = tag.step == middle
        self.tags = [weakref.ref(tag) for tag in tags if not tag.forgotten]
        self.forgotten += 1

    @property
    def tall(self) -> bool:
        return self.record >= (4 if self.of_graphs else 5) and self.span >= LEAST_STEPS

    def grows(self, optimized: bool) -> bool:
        """Graphs count even if they are dropped now and then, unless that is within a few updates."""
        if not self.tall or self.idle > self.pause * 1.5 + 1:
            return False
        if self.record > 2 * self.cleared_at:
            return True
        return self.of_graphs and self.record >= LEAST_STEPS and (self.updates >= 4 or not optimized)
