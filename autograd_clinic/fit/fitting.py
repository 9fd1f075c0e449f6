"""Measures a step with everything checkpointed, chooses a plan from that, and measures the plan."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._text import device_text, names_text, size_text
from ..memory.trace import Trace
from .block_facts import learn_blocks
from .budget import BudgetTooSmall, exact_text, read_budget
from .forecast import Bookmarks, Forecast, Marked
from .plan import Choice, Plan
from .rehearsal import Rehearsal, rehearsing
from .search import Names, least_memory, least_work
from .wrapping import Checkpointed

_ATTEMPTS = 4  # a prediction is off by a few bytes at most, so the second plan nearly always fits


def fit_memory(
    model: nn.Module, step: Callable[[], Tensor], budget: float | str, optimizer: Optimizer | None = None
) -> Plan:
    """Choose which repeated blocks to checkpoint, so that a training step's measured peak fits `budget`.

        plan = fit_memory(model, lambda: loss_fn(model(x), y), "8 GiB", optimizer)
        plan.apply()

    `step()` runs the forward pass and returns the loss. The budget covers parameters, gradients, optimizer
    state and everything that the step allocates. Nothing is changed until `plan.apply()`.
    """
    limit = read_budget(budget)
    if not callable(step):
        raise TypeError(
            f"step must be a function that returns the loss, not {type(step).__name__}. "
            "Write fit_memory(model, lambda: loss_fn(model(x), y), budget)."
        )
    with rehearsing(model, step, optimizer) as rehearsal:
        try:
            return _Fitting(rehearsal, limit).plan()
        except Exception as error:
            rehearsal.explain(error)
            raise


class _Fitting:
    def __init__(self, rehearsal: Rehearsal, budget: int) -> None:
        self.rehearsal, self.model, self.budget = rehearsal, rehearsal.model, budget
        self.blocks = rehearsal.blocks
        learn_blocks(self.blocks, rehearsal.loss)  # the first call may build tables, and so is not typical
        self.all_facts = learn_blocks(self.blocks, rehearsal.loss)
        if rehearsal.snapshot.elsewhere:
            raise ValueError("The step runs the model on another thread, whose memory cannot be measured.")
        rehearsal.snapshot.rewind()
        self.facts = {
            name: facts for name, facts in self.all_facts.items() if facts.saves and not facts.obstacle
        }
        rehearsal.warm_up(self.wrappers(frozenset()))
        places = [parameter.device for parameter in self.model.parameters()]
        bookmarks = Bookmarks(next((place for place in places if place.type != "cpu"), torch.device("cpu")))
        marked = [Marked(name, self.blocks[name], f.recipe, bookmarks) for name, f in self.facts.items()]
        self.forecast = Forecast(rehearsal.measure(marked), bookmarks, self.facts)
        self.traces: dict[Names, Trace] = {}

    def wrappers(self, plain: Names) -> list[Checkpointed]:
        return [
            Checkpointed(self.blocks[n], facts.recipe) for n, facts in self.facts.items() if n not in plain
        ]

    def measure(self, plain: Names) -> int:
        if plain not in self.traces:
            self.traces[plain] = self.rehearsal.measure(self.wrappers(plain))
        return self.traces[plain].total_peak

    def plan(self) -> Plan:
        work = {name: facts.work for name, facts in self.facts.items()}
        least, target = least_memory(self.forecast), self.budget
        for _ in range(_ATTEMPTS):
            start = frozenset() if self.forecast.peak(()) <= target else least
            if self.forecast.peak(start) > target:
                break
            plain = least_work(self.forecast, work, target, start)
            if self.measure(plain) <= self.budget:
                return self.describe(plain)
            target = min(self.forecast.peak(plain) - 1, target - (self.measure(plain) - self.budget))
        # These two do not depend on the budget, so a call with `least_peak` comes here and finds it again.
        best = min([least, frozenset()], key=self.measure)
        if self.measure(best) <= self.budget:
            return self.describe(best)
        raise self.refusal(self.traces[best])

    def refusal(self, trace: Trace) -> BudgetTooSmall:
        least = trace.total_peak
        split = trace.breakdown
        fixed = split["parameters"] + split["optimizer state"] + split["gradients"]
        remedy = "Use a smaller batch with `autograd_clinic.accumulate`, or mixed precision."
        if 2 * fixed > least:
            remedy = "Freeze some layers, or use a smaller model or an optimizer with less state."
        error = BudgetTooSmall(
            f"No plan fits {exact_text(self.budget)}. The least reachable peak on "
            f"{device_text(trace.device)} is {exact_text(least)}. Parameters, gradients and optimizer "
            "state, which no checkpoint shrinks, are "
            f"{size_text(fixed)} of that. " + " ".join([remedy, *self.remarks()])
        )
        error.least_peak = least
        return error

    def remarks(self) -> list[str]:
        notes = []
        for obstacle in dict.fromkeys(facts.obstacle for facts in self.all_facts.values() if facts.obstacle):
            names = [name for name, facts in self.all_facts.items() if facts.obstacle == obstacle]
            notes.append(f"Left alone ({obstacle}): {names_text(names)}.")
        if not self.facts and not notes:
            notes.append("The step calls no block that could be checkpointed: group layers into modules.")
        if any(facts.has_cache for facts in self.facts.values()):
            notes.append(
                "The model fills a key-value cache. Pass `use_cache=False` in training to save more."
            )
        if self.rehearsal.optimizer is None:
            notes.append("No optimizer was given, so its state and its step are not counted.")
        return notes

    def describe(self, plain: Names) -> Plan:
        recipes = {name: facts.recipe for name, facts in self.facts.items() if name not in plain}
        total = sum(facts.work for facts in self.facts.values()) or 1
        choices = [
            Choice(name, name in recipes, self.forecast.changes[name].most, facts.work / total)
            for name, facts in self.facts.items()
        ]
        notes = self.remarks()
        if recipes:
            share = sum(self.facts[name].work for name in recipes) / total
            notes.insert(
                0,
                f"Without the plan, the predicted peak is {size_text(self.forecast.peak(self.facts))}. "
                f"Backward repeats about {share:.0%} of the blocks' forward work.",
            )
        return Plan(self.budget, self.traces[plain], notes, choices, self.model, recipes)
