"""Predicts the peak of any plan from one trace in which every block is checkpointed.

A replay repeats its forward pass, allocation for allocation, and what outlives it is what the block saves.
Without the checkpoint there is no replay, and the forward pass's own allocations live that long instead.
So each block changes the memory curve by a curve of its own, and the curves of several blocks add up.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..memory.trace import Block, Trace
from .survey import Facts
from .wrapping import Checkpointed, Recipe

Call = tuple[str, int]  # a block's name, and which of its calls this is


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


class Forecast:
    def __init__(self, trace: Trace, bookmarks: Bookmarks, facts: dict[str, Facts]) -> None:
        # Time counts allocations. A block is alive from its own moment up to, not including, `freed[block]`.
        self.made: list[Block] = []
        self.freed: dict[Block, int] = {}
        marks: dict[Call, list[int]] = defaultdict(list)
        calls = iter(bookmarks.calls)
        backward = next((phase.start for phase in trace.phases if phase.name == "backward"), 0.0)
        self.turn = 0  # the moment at which backward begins
        self.shared: list[tuple[int, int, int]] = []
        for seconds, size, block in trace._measured.changes:
            if block.module == Bookmarks.__name__:
                if size > 0:
                    marks[next(calls)].append(len(self.made))
            elif size > 0:
                self.made.append(block)
                self.turn += seconds < backward
            else:
                self.freed[block] = len(self.made)
        self.curve = self._curve([(t, self._end(t), block.size) for t, block in enumerate(self.made)])
        spans: dict[str, list[tuple[int, int, int]]] = {name: [] for name in facts}
        for (name, number), times in marks.items():
            spans[name] += self._without_checkpoint(times, facts[name], number)
        self.changes = {name: self._curve(spans[name]) for name in facts}
        self.unshared = self.curve + self._curve(self.shared)  # once no checkpoint holds shared arguments

    def peak(self, plain: Collection[str]) -> int:
        """The total peak, when these blocks are not checkpointed and all others are."""
        base = self.unshared if len(plain) == len(self.changes) else self.curve
        return int(sum((self.changes[name] for name in plain), base).max(initial=0))

    def _end(self, time: int) -> int:
        return self.freed.get(self.made[time], len(self.made))

    def _curve(self, spans: list[tuple[int, int, int]]) -> np.ndarray:
        steps = np.zeros(len(self.made) + 1, dtype=np.int64)
        for start, end, size in spans:
            if start < end:
                steps[start] += size
                steps[end] -= size
        return steps.cumsum()[:-1]

    def _without_checkpoint(
        self, times: list[int], facts: Facts, number: int
    ) -> Iterator[tuple[int, int, int]]:
        """Spans of (start, end, bytes) to add to the curve for one call of a block."""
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
            self.shared.append((self.turn, last_use, -shared))
            yield end, last_use, -own

    def _twins(self, forward: range, replay: range) -> dict[int, int]:
        """For each allocation of the replay, the same one in the forward pass."""
        ours, theirs = (
            [(self.made[t].size, self.made[t].module) for t in span] for span in (replay, forward)
        )
        if ours == theirs[: len(ours)]:
            return dict(zip(replay, forward, strict=False))
        matches = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        return {replay[a + step]: forward[b + step] for a, b, length in matches for step in range(length)}
