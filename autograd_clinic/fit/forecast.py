"""Predicts the peak of any plan from one trace in which every block is checkpointed.

A replay repeats its forward pass, allocation for allocation, and what outlives it is what the block saves.
Without the checkpoint there is no replay, and the forward pass's own allocations live that long instead.
So each block changes the memory curve by a curve of its own, and the curves of several blocks add up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..memory.trace import Block, Trace
from .block_facts import BlockFacts
from .wrapping import Checkpointed, Recipe

Call = tuple[str, int]  # a block's name, and which of its calls this is
Span = tuple[int, int, int]  # bytes that are alive from one moment up to another: (start, end, size)


class Bookmarks(nn.Module):
    """Leaves a mark in a trace: an allocation of one byte, which the trace files under this class's name."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.calls: list[Call] = []

    def forward(self, call: Call) -> None:
        self.calls.append(call)
        torch.empty(1, dtype=torch.uint8, device=self.device)


class _Bracket:
    def __init__(self, mark: Callable[[], None]) -> None:
        self.mark = mark

    def __enter__(self) -> None:
        self.mark()

    def __exit__(self, *_: object) -> None:
        self.mark()


class Marked(Checkpointed):
    """Marks each pass through the block three times: its preparation, its start and its end."""

    def __init__(self, name: str, block: nn.Module, recipe: Recipe, bookmarks: Bookmarks) -> None:
        super().__init__(block, recipe)
        self.name, self.bookmarks, self.calls = name, bookmarks, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        mark = partial(self.bookmarks, (self.name, self.calls))
        self.calls += 1

        def forward(*args: Any, **kwargs: Any) -> Any:
            mark()
            return self.__wrapped__(*args, **kwargs)

        with _Bracket(mark):
            return self.run(forward, args, kwargs, context_fn=lambda: (nullcontext(), _Bracket(mark)))


class Staircase:
    """A sum of spans, kept as the few moments at which it changes, so that its size is that of one block."""

    def __init__(self, spans: list[Span], moments: int) -> None:
        rises = Counter({0: 0})
        for start, end, size in spans:
            if start < end:
                rises.update({start: size, end: -size})
        self.times = np.array(sorted(rises))
        self.rises = np.array([rises[time] for time in sorted(rises)], dtype=np.int64)
        self.levels, self.lengths = self.rises.cumsum(), np.diff(self.times, append=moments)
        self.most = int(self.levels.max())

    def values(self) -> np.ndarray:
        return self.levels.repeat(self.lengths)

    def peak_on(self, curve: np.ndarray, sign: int = 1) -> int:
        """The peak of `curve + sign * self.values()`."""
        return int((np.maximum.reduceat(curve, self.times) + sign * self.levels).max())


class Forecast:
    def __init__(self, trace: Trace, bookmarks: Bookmarks, facts: dict[str, BlockFacts]) -> None:
        # Time counts allocations. A block is alive from its own moment up to, not including, `freed[block]`.
        self.made: list[Block] = []
        self.freed: dict[Block, int] = {}
        marks: dict[Call, list[int]] = defaultdict(list)
        calls = iter(bookmarks.calls)
        backward = next((phase.start for phase in trace.phases if phase.name == "backward"), 0.0)
        self.backward_begins = 0
        self.shared: list[Span] = []
        for seconds, size, block in trace._measured.changes:
            if block.module == Bookmarks.__name__:
                if size > 0:
                    marks[next(calls)].append(len(self.made))
            elif size > 0:
                self.made.append(block)
                if seconds < backward:
                    self.backward_begins += 1
            else:
                self.freed[block] = len(self.made)
        spans: dict[str, list[Span]] = {name: [] for name in facts}
        for (name, number), times in marks.items():
            spans[name] += self._without_checkpoint(times, facts[name], number)
        moments = len(self.made) + 1
        self.changes = {name: Staircase(spans[name], moments) for name in facts}
        self.curve = Staircase([(t, self._end(t), b.size) for t, b in enumerate(self.made)], moments).values()

    def curve_of(self, plain: Collection[str]) -> np.ndarray:
        """Memory at each moment, when these blocks are not checkpointed and all others are."""
        rises = np.zeros_like(self.curve)
        for name in plain:
            rises[self.changes[name].times] += self.changes[name].rises
        curve = self.curve + rises.cumsum()
        if len(plain) == len(self.changes):  # no checkpoint is left to hold the arguments that blocks share
            curve += Staircase(self.shared, len(curve)).values()
        return curve

    def peak(self, plain: Collection[str]) -> int:
        return int(self.curve_of(plain).max())

    def _end(self, time: int) -> int:
        return self.freed.get(self.made[time], len(self.made))

    def _without_checkpoint(self, times: list[int], facts: BlockFacts, number: int) -> Iterator[Span]:
        """What to add to the curve for one call of a block."""
        (prepare, start, end), *replays = zip(times[::3], times[1::3], times[2::3], strict=False)
        gone = list(range(prepare, start))
        needed: dict[int, int] = {}
        last_use = end
        for again, restart, stop in replays:
            gone += range(again, stop)
            if again and self._end(again - 1) == stop:  # the random state that the replay puts back
                gone.append(again - 1)
            twins = self._twins(range(start, end), range(restart, stop))
            for time in range(again, stop):
                size, until = self.made[time].size, self._end(time)
                if until <= stop:
                    continue
                last_use = max(last_use, until)
                if time in twins:
                    needed[twins[time]] = max(until, needed.get(twins[time], 0))
                elif time >= restart or size in facts.overwritten.values():
                    yield end, until, size
        for time in gone:
            yield time, self._end(time), -self.made[time].size
        for time, until in needed.items():
            yield self._end(time), until, self.made[time].size
        if number < len(facts.spare_inputs):
            own, shared = facts.spare_inputs[number]
            self.shared.append((self.backward_begins, last_use, -shared))
            yield end, last_use, -own

    def _twins(self, forward: range, replay: range) -> dict[int, int]:
        """For each allocation of the replay, the same one in the forward pass."""
        replayed, original = (
            [(self.made[t].size, self.made[t].module) for t in span] for span in (replay, forward)
        )
        if replayed == original[: len(replayed)]:
            return dict(zip(replay, forward, strict=False))
        matches = SequenceMatcher(None, replayed, original, autojunk=False).get_matching_blocks()
        return {replay[a + step]: forward[b + step] for a, b, length in matches for step in range(length)}
