"""Causes that lie in how a reentrant checkpoint is joined to the graph."""

from dataclasses import dataclass, field

from ...observe.source import Line
from ..state import Tensors
from .runs import Failure
from .segments import Segment

NON_REENTRANT = "Pass `use_reentrant=False`."


@dataclass(frozen=True)
class Cause:
    """`watch` names state whose change is to blame. The line that changes it is better than `line`."""

    text: str
    fix: str
    line: Line | None
    segment: Segment = field(repr=False)
    lesson: str = "01_checkpoint_basics"
    watch: str | None = None


def describe(segment: Segment) -> str:
    """Such as "the checkpoint around `blocks.0`"."""
    what = f"`{segment.hand_written}`" if segment.hand_written else "the checkpoint"
    if name := segment.module or next((name for name, _ in segment.forward_pass.modules), None):
        return f"{what} around {'module ' * name[0].isdigit()}`{name}`"
    return f"{what} in `{segment.caller}`" if segment.caller else what


def cut(segment: Segment) -> Cause | None:
    """Why no gradient, or not all of it, can flow through this segment."""
    if not segment.reentrant or not segment.in_training:
        return None
    fix, lesson = NON_REENTRANT, "01_checkpoint_basics"
    if segment.hand_written:
        fix = "Use `torch.utils.checkpoint.checkpoint` with `use_reentrant=False` instead."
    if segment.by_transformers:
        fix = 'Enable the library\'s checkpointing with no options, or with `{"use_reentrant": False}`.'
        lesson = "05_transformers"
    if segment.hidden_output:
        lesson = "05_transformers"
        reason = (
            f"it returns tensors inside {'an' if segment.hidden_output[0] in 'AEIOU' else 'a'} "
            f"`{segment.hidden_output}`, where autograd does not look for them"
        )
    elif segment.hidden_input and not (segment.linked and segment.replays):
        reason = (
            f"the tensor `{segment.hidden_input}` is inside a container, where autograd does not look for it"
        )
    elif not segment.linked and segment.forward_pass.parameters:
        reason = "its inputs are integers, which" if segment.only_integers else "its inputs"
        reason += " need no gradient, so autograd leaves it out of the graph"
    else:
        return None
    subject = describe(segment)
    return Cause(
        f"{subject[0].upper()}{subject[1:]} is reentrant, and {reason}.", fix, segment.line, segment, lesson
    )


def stash(segment: Segment) -> Cause | None:
    """A suspect only: a tensor that is kept for a log does no harm."""
    if not segment.stashed or not segment.in_training:
        return None
    path, line = segment.stashed
    return Cause(
        f"`{path}` is stored from inside {describe(segment)}, which is reentrant. Its forward pass builds no "
        "graph, so a loss that uses this tensor trains nothing.",
        "Return that tensor from the checkpointed function, or pass `use_reentrant=False`.",
        line or segment.line,
        segment,
        watch=path.rpartition("[")[0] if path.endswith("]") else path,
    )


def forgotten(segment: Segment, gradients: Tensors) -> Cause | None:
    """A hand-written replay that uses trainable parameters, and gives none of them a gradient."""
    used = [name for replay in segment.replays for name in replay.parameters]
    if not (segment.hand_written and segment.reentrant and used):
        return None
    if any(gradients[name] is not None for name in used):
        return None
    return Cause(
        f"The backward of {describe(segment)} differentiates its replay, but not for the parameters.",
        "Call `torch.autograd.backward` on the replay's output, or pass the parameters to `apply` and return "
        "their gradients.",
        segment.line,
        segment,
    )


def refusal(failure: Failure, segments: list[Segment]) -> Cause | None:
    """The known reasons for which PyTorch refuses to go back through a checkpoint."""
    reentrant = [segment for segment in segments if segment.reentrant and segment.in_training]
    replayed = [segment for segment in reentrant if segment.replays]
    text, fix, lesson, watch = failure.text, NON_REENTRANT, "01_checkpoint_basics", None
    if "incompatible with .grad()" in text or "not have been used in the graph" in text:
        suspects, lesson = reentrant[-1:], "03_gradnorm"
        reason = "is reentrant, so `autograd.grad` and `backward(inputs=...)` cannot go into it or through it"
    elif "none of output has requires_grad" in text:
        suspects = replayed[:1]
        reason = (
            "is reentrant, and nothing that it returns needs a gradient: it runs under `no_grad`, or detaches"
        )
    elif "a second time" in text:
        suspects = [segment for segment in replayed if segment.hidden_input] or replayed[:1]
        reason = (
            "is reentrant and uses a tensor with a history that is not one of its own arguments. Its "
            "replay's backward frees that history, which is needed again later"
        )
    elif "inplace operation" in text or "in-place operation" in text:
        suspects = [segment for segment in segments if segment.overwritten_input]
        reason = "needs its input for the replay, and an in-place operation has overwritten that"
        fix = "Use the out-of-place form (`inplace=False`, or `x = x + y`), or start the segment elsewhere."
        watch = suspects[0].overwritten_input if suspects else None
    else:
        return None
    if not suspects:
        return None
    subject = describe(suspects[0])
    return Cause(
        f"{subject[0].upper()}{subject[1:]} {reason}.", fix, suspects[0].line, suspects[0], lesson, watch
    )
