"""Causes that lie in a replay which does not repeat its forward pass."""

import math
from collections import defaultdict
from typing import Any

from ..._text import names_text
from ...observe.reachable import HOOKS
from ...observe.source import Line
from ..tolerance import tolerance_for
from .cuts import Cause, describe
from .passes import Divergence, Fingerprint, Named, Operation, Pass, diverge
from .segments import Segment
from .watchpoint import Stamp

_PASS_IT_IN = (
    "Pass the value to the checkpoint as an argument, return the new value, and store it outside the "
    "checkpoint. Turn caches off while training."
)


class Unmatched(Exception):
    """A hand-written backward recomputes something, but not in a way that lines up with its forward."""


def is_recomputation(segment: Segment) -> bool:
    """An `autograd.Function` counts if its backward differentiates work like that of its forward."""
    if not segment.hand_written:
        return segment.in_training
    forward = segment.forward_pass
    return any(
        replay.differentiated
        and (replay.modules or replay.parameters or _offsets(forward.operations, replay.operations))
        for replay in segment.replays
    )


def _offsets(forward: list[Operation], replay: list[Operation]) -> list[tuple[int, int]]:
    """Where the shorter list of operations occurs in the longer: a start in each."""
    ours, theirs = ([operation.name for operation in part] for part in (forward, replay))
    length = min(len(ours), len(theirs))
    starts = [(i, 0) for i in range(len(ours) - length + 1)] + [
        (0, j) for j in range(1, len(theirs) - length + 1)
    ]
    return [(i, j) for i, j in starts if length and ours[i : i + length] == theirs[j : j + length]]


def _line_up(forward: Pass, replay: Pass) -> Divergence | None:
    tries = [
        diverge(forward.operations[i:], replay.operations[j:])
        for i, j in _offsets(forward.operations, replay.operations)
    ]
    if any(attempt is None or not attempt.lasting for attempt in tries):
        return None
    if len(tries) == 1:
        return tries[0]
    if set(forward.modules) != set(replay.modules):
        return diverge(forward.operations, replay.operations)
    return _by_totals(forward, replay)


def _by_totals(forward: Pass, replay: Pass) -> Divergence | None:
    """For a replay in another order, or in chunks: what each module computes must add up to the same."""
    called = {name for name, _ in replay.modules}

    def grouped(record: Pass) -> dict[object, list[Operation]]:
        groups = defaultdict(list)
        for operation in record.operations:
            module = operation.module if operation.module in called else None
            if operation.outputs and (module or operation.random):
                groups[module, operation.name].append(operation)
        return dict(groups.items())

    ours, theirs = grouped(forward), grouped(replay)
    if not theirs or ours.keys() != theirs.keys():
        raise Unmatched
    for key, operations in theirs.items():
        (count, total, allowed), (again, other, _) = _totals(ours[key]), _totals(operations)
        if count == again and abs(total - other) <= allowed:
            continue
        if count == again and operations[0].random:
            return Divergence(ours[key][0], operations[0], None, True)
        raise Unmatched
    return None


def _totals(operations: list[Operation]) -> tuple[int, float, float]:
    """How many values they gave, the sum of those, and how far rounding may move that sum."""
    count, total, variance = 0, 0.0, 0.0
    for output in (output for operation in operations for output in operation.outputs or []):
        if output.total is not None and output.values is not None and (size := math.prod(output.shape)):
            count, total = count + size, total + float(output.total)
            squares = size * float(output.values.cpu().double().square().mean()) + float(output.total) ** 2
            variance += squares * tolerance_for([output.dtype]) ** 2
    return count, total, math.sqrt(variance)


def _unequal_lengths(forward: Pass, replay: Pass) -> Divergence | None:
    """One pass went on after the other had ended. That may be only for a log, so it is not `lasting`."""
    if not replay.finished or len(forward.operations) == len(replay.operations):
        return None
    end = min(len(forward.operations), len(replay.operations))
    nothing = Operation("", None, None, [], False)
    return Divergence([*forward.operations, nothing][end], [*replay.operations, nothing][end], None, False)


def bad_replay(segment: Segment) -> tuple[Cause, bool] | None:
    """Why a replay differed, and whether the difference lasted to the end of the segment."""
    forward = segment.forward_pass
    for replay in segment.replays:
        found = (
            _line_up(forward, replay)
            if segment.hand_written
            else diverge(forward.operations, replay.operations) or _unequal_lengths(forward, replay)
        )
        if found:
            return _explain(segment, forward, replay, found), found.lasting
    return None


def _explain(segment: Segment, forward: Pass, replay: Pass, found: Divergence) -> Cause:
    def cause(text: str, fix: str, line: Line | None = None, **more: Any) -> Cause:
        return Cause(f"In {describe(segment)}, {text}.", fix, line or segment.line, segment, **more)

    calls = list(zip(forward.modules, replay.modules, strict=False))
    other = next(((ours, theirs) for (ours, _), (theirs, _) in calls if ours != theirs), None)
    swap = other and f"the replay called `{other[1]}` where the forward pass called `{other[0]}`"
    # Sources that the forward pass drew from, and that stood elsewhere when the replay began.
    drawn = [
        source
        for source, before in forward.random_before.items()
        if before not in (forward.random_after[source], replay.random_before[source])
    ]
    changed = _changed_state(forward, replay, found)

    for (name, training), (same_name, later) in calls:
        if name == same_name and training != later:
            modes = ("eval", "training")
            return cause(
                f"`{name}` was in {modes[training]} mode for the forward pass, but in {modes[later]} mode "
                "for the replay: the mode was switched before backward",
                "Switch the mode back before backward, or evaluate after it.",
                watch=f"{name}.training",
            )
    if foreign := [source for source in drawn if source != "PyTorch"]:
        return cause(
            f"random numbers differed in the replay: they come from {foreign[0]}, and a checkpoint rewinds "
            "only PyTorch's own generator" + (f". So {swap}" if swap else ""),
            "Draw them outside the checkpoint and pass them in, or draw them with torch.",
            found.forward.line,
            watch=foreign[0],
        )
    if found.forward.own_generator and not found.inputs:
        return cause(
            f"random numbers differed in the replay: `{found.forward.name}` draws from a `torch.Generator` "
            "of your own, and a checkpoint rewinds only the default one",
            "Draw them outside the checkpoint and pass them in, or leave `generator=` out.",
            found.forward.line,
        )
    if drawn and segment.hand_written and not found.inputs:
        return cause(
            "random numbers differed in the replay: its backward does not rewind the random generator",
            "Save `torch.get_rng_state()` in forward and set it again, under `torch.random.fork_rng`, for "
            "the replay; or use `torch.utils.checkpoint.checkpoint`, which does.",
            found.replay.line,
        )
    if drawn and not segment.preserves_rng:
        return cause(
            "random numbers differed in the replay, because `preserve_rng_state=False` does not rewind the "
            f"generator for `{found.forward.name}`",
            "Leave `preserve_rng_state` at its default, True.",
        )
    kinds = [operation.outputs[0].dtype for operation in found[:2] if operation.outputs]
    if not swap and not found.inputs and len(set(kinds)) == 2:
        return cause(
            f"`{found.forward.name}` ran in {kinds[0]} for the forward pass, but in {kinds[1]} for the "
            "replay: autocast was set differently",
            "Decorate forward and backward with `torch.amp.custom_fwd` and `custom_bwd`.",
            found.replay.line,
        )
    if hooked := [
        path for path in forward.stamps.keys() | replay.stamps.keys() if _rehooked(path, forward, replay)
    ]:
        return cause(
            f"the hooks on `{min(hooked).rpartition('.')[0]}` changed before the replay: {_symptom(found)}",
            "Add and remove hooks only before the forward pass or after backward.",
            watch=min(hooked),
        )
    stood_in, parameter = found.inputs or (None, None)
    if isinstance(stood_in, Fingerprint) and isinstance(parameter, Named) and parameter.name in changed:
        return cause(
            f"another tensor stood in for `{parameter.name}` during the forward pass, as under "
            "`functional_call`, and the replay used the parameter itself",
            "Swap the weights inside the checkpointed function.",
        )
    variables = [path for path in changed if _rebound(path, forward, replay)]
    if (swap and changed) or (variables and isinstance(found.inputs and found.inputs[0], Named)):
        why = f", because {names_text(variables or changed[:1])} had changed by then" if changed else ""
        return cause(
            f"{swap or _symptom(found)}{why}",
            "A function looks its variables up when it runs. Pass the module itself to the checkpoint, or "
            "bind the loop's variables with `functools.partial` or default arguments.",
        )
    if changed:
        rebound, path = changed[0] in variables, "model." * changed[0][0].isdigit() + changed[0]
        return cause(
            f"the replay read `{path}` after it had changed: {_symptom(found)}",
            _PASS_IT_IN,
            None if rebound else found.forward.line,
            lesson="02_ddp",
            watch=None if rebound else changed[0],
        )
    return cause(
        swap or _symptom(found),
        "Make the segment depend only on its arguments and parameters: not on state that changes before "
        "backward, a `with` block that ends before it, or on whether gradients are enabled."
        + " They are off in a reentrant forward pass and on in its replay."
        * segment.reentrant,
        None if swap else found.forward.line,
    )


def _rebound(path: str, forward: Pass, replay: Pass) -> bool:
    """A variable that names something else now, as opposed to a tensor that was written into."""
    before, after = forward.stamps[path], replay.stamps[path]
    return path.isidentifier() and not (before.is_tensor and before.identity == after.identity)


def _rehooked(path: str, forward: Pass, replay: Pass) -> bool:
    module, _, name = path.rpartition(".")
    seen_by_both = all(f"{module}.training" in record.stamps for record in (forward, replay))
    return name in HOOKS and seen_by_both and forward.stamps.get(path) != replay.stamps.get(path)


def _changed_state(forward: Pass, replay: Pass, found: Divergence) -> list[str]:
    """What the segment could reach that had changed. What holds the very input that differed comes first."""
    before, after = forward.stamps, replay.stamps
    changed = [path for path in reversed(before) if path in after and before[path] != after[path]]

    def holds(stamp: Stamp, value: Any) -> bool:
        return (
            stamp.identity == value.identity
            if isinstance(value, Fingerprint)
            else stamp.detail == repr(value)
        )

    def rank(path: str) -> tuple[bool, bool]:
        matches = found.inputs and (
            holds(before[path], found.inputs[0]) or holds(after[path], found.inputs[1])
        )
        written_in_place = before[path].is_tensor and before[path].identity == after[path].identity
        return not matches, written_in_place  # as BatchNorm's counter is, harmlessly

    return sorted(changed, key=rank)


def _symptom(found: Divergence) -> str:
    name = found.forward.name
    if name != found.replay.name:
        ran = [f"`{operation.name}`" if operation.name else "nothing more" for operation in found[:2]]
        return f"the replay ran {ran[1]} where the forward pass ran {ran[0]}"
    if not found.inputs:
        return f"`{name}` gave another result in the replay, from the same inputs"
    ours, theirs = map(_value_text, found.inputs)
    if ours == theirs:
        return f"`{name}` was given {ours} both times, but with other values in the replay"
    return f"`{name}` was given {ours} in the forward pass and {theirs} in the replay"


def _value_text(value: object) -> str:
    if isinstance(value, Fingerprint):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return f"`{value.name}`" if isinstance(value, Named) else str(value)
