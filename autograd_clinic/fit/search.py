"""Chooses the blocks that can do without a checkpoint. Each function returns such a set of names."""

from collections.abc import Iterable
from itertools import combinations

from .forecast import Forecast

Names = frozenset[str]
_FEW = 10  # with up to this many blocks, every plan is considered
# With more, the search is greedy. Its effort is capped, so that its time stays small beside a step's.
_ROUNDS = 8  # of improving a plan. Later ones seldom find anything.
_TRIALS = 4000  # of one block each, in a round: up to 63 blocks can each be tried in every variation


def least_memory(forecast: Forecast) -> Names:
    """That is not always all checkpointed: a small block's checkpoint can cost more than it saves."""
    late_first = list(reversed(forecast.changes))
    if len(late_first) <= _FEW:
        return min(_every_plan(late_first), key=forecast.peak)

    def descend(start: Iterable[str]) -> Names:
        plain = set(start)
        for _ in range(_ROUNDS):
            curve = forecast.curve_of(plain)
            before = peak = curve.max()
            for name in late_first:
                change, sign = forecast.changes[name], -1 if name in plain else 1
                if (lower := change.peak_on(curve, sign)) < peak:
                    plain ^= {name}
                    curve, peak = curve + sign * change.values(), lower
            if peak == before:
                break
        return frozenset(plain)

    harmless = [name for name in late_first if forecast.changes[name].most <= 0]
    return min([*map(descend, ([], harmless, late_first)), frozenset(late_first)], key=forecast.peak)


def least_work(forecast: Forecast, work: dict[str, int], budget: int, start: Names) -> Names:
    """Spares as much recomputation as the budget allows. Many blocks are searched greedily, with swaps."""
    if forecast.peak(work) <= budget:
        return frozenset(work)
    late_first = list(reversed(work))
    thrifty = sorted(late_first, key=lambda name: -work[name] / max(1, forecast.changes[name].most))

    def spared(plain: Names) -> int:
        return sum(work[name] for name in plain)

    def filled(start: Names, order: Iterable[str]) -> Names:
        plain, curve = set(start), forecast.curve_of(start)
        for name in order:
            if name not in plain and forecast.changes[name].peak_on(curve) <= budget:
                plain.add(name)
                curve += forecast.changes[name].values()
        return frozenset(plain)

    def some_of(names: list[str]) -> list[str]:
        return names[:: 1 + len(names) * len(work) // _TRIALS]

    if len(work) <= _FEW:
        plans = sorted(_every_plan(late_first), key=spared, reverse=True)
        return next(plain for plain in plans if forecast.peak(plain) <= budget)
    # The last block goes first: its checkpoint saves nothing, since backward replays it at once.
    orders = [late_first, thrifty, *([late_first[0], name, *thrifty] for name in some_of(late_first))]
    best = max((filled(start, order) for order in orders), key=spared)
    for _ in range(_ROUNDS):
        dropped = some_of([name for name in late_first if name in best])
        swaps = [filled(best - {out}, [name for name in thrifty if name != out]) for out in dropped]
        better = max([best, *(plain for plain in swaps if forecast.peak(plain) <= budget)], key=spared)
        if better == best:
            break
        best = better
    return best


def _every_plan(names: list[str]) -> list[Names]:
    return [frozenset(some) for count in range(len(names) + 1) for some in combinations(names, count)]
