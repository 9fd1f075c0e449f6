"""A model of PyTorch's CUDA caching allocator, with its default settings.

Its constants and steps are those of `c10/cuda/CUDACachingAllocator.cpp`. The allocator asks the driver for
*segments*, which count as reserved, and cuts *blocks* from them, which count as allocated.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass, field

MIB = 2**20
BLOCK_STEP = 512  # kMinBlockSize
_LARGEST_SMALL = MIB  # kSmallSize: requests up to this share small segments
SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
_MEDIUM_SEGMENT = 20 * MIB  # kLargeBuffer, for requests below the next size
_LEAST_OWN_SEGMENT = 10 * MIB  # kMinLargeAlloc
_SEGMENT_STEP = 2 * MIB  # kRoundLarge
_TOP_ADDRESS = 2**47  # Linux hands out addresses downwards


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(eq=False, slots=True)
class Chunk:
    """A block: a piece of a segment, between its neighbours."""

    address: int
    size: int
    pool: tuple[int, bool]  # the stream, and whether the segment is small
    is_free: bool = True
    before: "Chunk | None" = field(default=None, repr=False)
    after: "Chunk | None" = field(default=None, repr=False)


class CachingAllocator:
    """Past its `limit` it releases its cache, as PyTorch does. Then it goes on, where PyTorch would raise."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.limit, self.has_overflowed = limit, False
        self.allocated = self.reserved = self.allocated_peak = self.reserved_peak = 0
        self.history: list[int] = []  # the size of each segment that it has asked for
        self._lowest = _TOP_ADDRESS
        self._chunks: dict[int, Chunk] = {}
        self._free: dict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)  # sizes and addresses

    def allocate(self, request: int, stream: int = 0) -> Chunk:
        """From the smallest free block that is large enough."""
        size = round_up(max(request, 1), BLOCK_STEP)
        pool = stream, size <= _LARGEST_SMALL
        place = bisect_left(free := self._free[pool], (size, 0))
        chunk = self._chunks[free[place][1]] if place < len(free) else self._new_segment(size, pool)
        return self._take(chunk, size)

    def free(self, chunk: Chunk) -> None:
        """It merges with free neighbours, and stays reserved."""
        self.allocated -= chunk.size
        if (after := chunk.after) and after.is_free:
            self._unlist(after)
            self._merge(chunk, after)
        if (before := chunk.before) and before.is_free:
            self._unlist(before)
            self._merge(before, chunk)
            chunk = before
        self._list(chunk)

    def empty_cache(self) -> None:
        """Only a segment that is wholly free can go back to the driver."""
        for chunk in [self._chunks[address] for free in self._free.values() for _, address in free]:
            if not chunk.before and not chunk.after:
                self._unlist(chunk)
                del self._chunks[chunk.address]
                self.reserved -= chunk.size

    def segments(self) -> list[list[tuple[int, bool]]]:
        """Each segment's blocks, as their size and whether they are in use."""
        segments = []
        for first in (chunk for chunk in self._chunks.values() if chunk.before is None):
            chunk: Chunk | None = first
            segments.append(blocks := list[tuple[int, bool]]())
            while chunk:
                blocks.append((chunk.size, not chunk.is_free))
                chunk = chunk.after
        return segments

    def _take(self, chunk: Chunk, size: int) -> Chunk:
        self._unlist(chunk)
        spare, is_small = chunk.size - size, chunk.pool[1]
        if spare >= BLOCK_STEP if is_small else spare > _LARGEST_SMALL:  # should_split
            self._split(chunk, size)
        self.allocated += chunk.size
        self.allocated_peak = max(self.allocated_peak, self.allocated)
        return chunk

    def _new_segment(self, request: int, pool: tuple[int, bool]) -> Chunk:
        size = round_up(request, _SEGMENT_STEP)  # get_allocation_size
        if request < _LEAST_OWN_SEGMENT:
            size = SMALL_SEGMENT if pool[1] else _MEDIUM_SEGMENT
        if self.reserved + size > self.limit:
            self.empty_cache()
            self.has_overflowed |= self.reserved + size > self.limit
        self.history.append(size)
        return self._add_segment(self._lowest - size, size, pool)

    def _add_segment(self, address: int, size: int, pool: tuple[int, bool]) -> Chunk:
        self._chunks[address] = chunk = Chunk(address, size, pool)
        self._list(chunk)
        self._lowest = min(self._lowest, address)
        self.reserved += size
        self.reserved_peak = max(self.reserved_peak, self.reserved)
        return chunk

    def _split(self, chunk: Chunk, size: int) -> Chunk:
        rest = Chunk(chunk.address + size, chunk.size - size, chunk.pool, True, chunk, chunk.after)
        if chunk.after:
            chunk.after.before = rest
        chunk.size, chunk.after, self._chunks[rest.address] = size, rest, rest
        self._list(rest)
        return rest

    def _merge(self, first: Chunk, second: Chunk) -> None:
        first.size, first.after = first.size + second.size, second.after
        if second.after:
            second.after.before = first
        del self._chunks[second.address]

    def _list(self, chunk: Chunk) -> None:
        chunk.is_free = True
        insort(self._free[chunk.pool], (chunk.size, chunk.address))

    def _unlist(self, chunk: Chunk) -> None:
        chunk.is_free, free = False, self._free[chunk.pool]
        del free[bisect_left(free, (chunk.size, chunk.address))]
