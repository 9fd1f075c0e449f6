"""Chooses the blocks that can do without a checkpoint. Each function returns such a set of names."""

from collections.abc import Iterable
from itertools import combinations

from .forecast import Forecast

Names = frozenset[str]
_FEW = 10  # with up to this many blocks, every plan is considered


def least_memory(forecast: Forecast) -> Names:
    """That is not always all checkpointed: a small block's checkpoint can cost more than it saves."""
    everything = frozenset(forecast.changes)

    def descend(plain: Names) -> Names:
        while True:
            options = [plain, *(plain ^ {name} for name in reversed(forecast.changes))]
            if (best := min(options, key=forecast.peak)) == plain:
                return plain
            plain = best

    harmless = frozenset(name for name in everything if forecast.changes[name].max(initial=0) <= 0)
    return min(map(descend, (frozenset(), harmless, everything)), key=forecast.peak)


def least_work(forecast: Forecast, work: dict[str, int], budget: int, start: Names) -> Names:
    """Spares as much recomputation as the budget allows. Many blocks are searched greedily, with swaps."""
    if forecast.peak(work) <= budget:
        return frozenset(work)
    late_first = list(reversed(work))
    cost = {name: max(1, int(forecast.changes[name].max(initial=0))) for name in work}
    thrifty = sorted(late_first, key=lambda name: -work[name] / cost[name])

    def spared(plain: Names) -> int:
        return sum(work[name] for name in plain)

    def filled(plain: Names, order: Iterable[str]) -> Names:
        curve = sum((forecast.changes[name] for name in plain), forecast.curve)
        for name in order:
            if name not in plain and (grown := curve + forecast.changes[name]).max() <= budget:
                plain, curve = plain | {name}, grown
        return plain

    if len(work) <= _FEW:
        plans = [frozenset(names) for count in range(len(work)) for names in combinations(late_first, count)]
        return next(p for p in sorted(plans, key=spared, reverse=True) if forecast.peak(p) <= budget)
    # The last block goes first: its checkpoint saves nothing, since backward replays it at once.
    orders = [late_first, thrifty, *([late_first[0], name, *thrifty] for name in late_first)]
    best = max((filled(start, order) for order in orders), key=spared)
    while True:
        swaps = [filled(best - {out}, [n for n in thrifty if n != out]) for out in late_first if out in best]
        better = max([best, *(plain for plain in swaps if forecast.peak(plain) <= budget)], key=spared)
        if better == best:
            return best
        best = better
