"""Rules for why parameters get a gradient only in the reference."""

from ..rules import BASICS, Rules
from .causes import Cause, Pair


class Absent:
    def __init__(self, pair: Pair, parameters: list[str]) -> None:
        self.pair, self.run, self.record, self.parameters = (
            pair,
            pair.candidate,
            pair.candidate.record,
            parameters,
        )
        owners = (name.rpartition(".")[0] or "model" for name in parameters)
        self.idle = [name for name in owners if name not in self.record.modes]  # never ran with gradients on


absence_rule: Rules[Absent, Cause] = Rules()


@absence_rule
def no_backward(seen: Absent) -> Cause | None:
    fix = "Call `loss.backward()` in it. Returning the loss, or `autograd.grad`, leaves nothing in `.grad`."
    return None if seen.record.backwards else Cause("The candidate never calls backward.", fix, seen.run.line)


@absence_rule
def cleared_at_the_end(seen: Absent) -> Cause | None:
    for edit in seen.record.edits:
        if edit.kind == "cleared" and edit.after == len(seen.record.backwards):
            text = "Gradients are cleared after the last backward call."
            return Cause(text, "Clear them before the first micro-batch instead.", edit.line)
    return None


@absence_rule
def frozen(seen: Absent) -> Cause | None:
    if set(seen.parameters).isdisjoint(seen.run.frozen):
        return None
    text = "The candidate sets `requires_grad` to False for them."
    return Cause(text, "Freeze the same parameters in both.", seen.run.definition)


@absence_rule
def reentrant_checkpoint(seen: Absent) -> Cause | None:
    lines = [line for line, cuts_off in seen.record.checkpoints if cuts_off]
    text = "No input of this reentrant checkpoint requires grad, so backward never enters it."
    return Cause(text, "Pass `use_reentrant=False`.", lines[0], BASICS) if lines else None


@absence_rule
def under_no_grad(seen: Absent) -> Cause | None:
    if not (name := next((name for name in seen.idle if name in seen.record.untracked), None)):
        return None
    text = f"`{name}` runs only with gradients off, as under `no_grad`."
    return Cause(text, "Run it with gradients on.", seen.record.untracked[name])


@absence_rule
def never_called(seen: Absent) -> Cause | None:
    if not (name := next((name for name in seen.idle if name in seen.pair.reference.record.modes), None)):
        return None
    return Cause(f"The candidate never calls `{name}`.", "Run the same model in both.", seen.run.line)


@absence_rule
def detached(seen: Absent) -> Cause | None:
    if not seen.pair.own_detach:
        return None
    fix = "Remove it, or carry the gradient across the cut with a backward call."
    return Cause(
        "This `detach()` cuts the graph, and the reference has no such cut.", fix, seen.pair.own_detach[0]
    )


@absence_rule
def not_connected(seen: Absent) -> Cause:
    fix = "Look for a loss term that is left out, or that passes through `.item()`, `.data` or a new tensor."
    return Cause("The candidate's loss is not connected to them.", fix, seen.run.line)
