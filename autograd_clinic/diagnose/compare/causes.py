"""Reads the cause of a difference from what the two runs were seen to do."""

import ast
import linecache
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from ..._text import list_text, names_text
from ...observe.source import Line
from .observer import Edit, Scaling
from .runs import Run
from .samples import outputs_differ, weights

ACCUMULATION, BASICS = "04_accumulation", "01_checkpoint_basics"
_BY_TOTAL = "Sum each micro-batch's loss and divide by the total count, or let `helpers.accumulate` do it."


class Cause(NamedTuple):
    text: str
    fix: str
    line: Line | None
    lesson: str = ACCUMULATION


def of_scale(ours: Run, theirs: Run, factor: float, tolerance: float) -> Cause:
    """What it likely means that every gradient is `factor` times the reference's."""
    record, size = ours.record, abs(factor)
    count = max(len(record.backwards), len(record.samples.sizes))
    scalings = next((call.scalings for call in record.backwards if call.scalings), [])
    divisions = [scaling for scaling in scalings if scaling.factor < 1]
    late = [edit for edit in _own_edits(ours, theirs) if edit.kind in ("clipped", "rewritten")]

    def about(number: float) -> bool:
        return math.isclose(size, number, rel_tol=max(tolerance, 1e-3))

    if factor < 0:
        return Cause(
            "The loss has the opposite sign.", "Negate the loss, so that it is minimised.", ours.line
        )
    for run, power, who in (ours, 1, "candidate"), (theirs, -1, "reference"):
        scaler = run.record.scaler
        if scaler and scaler.factor > 1 and size**power >= scaler.factor / max(count, 1) * 0.9:
            text = f"The {who}'s GradScaler multiplies the loss by {scaler.factor:g}, and that is not undone."
            return Cause(text, "Call `scaler.unscale_(optimizer)` after the last backward.", scaler.line)
    for run, who, shrunk in (ours, "candidate", size < 1), (theirs, "reference", size > 1):
        other = theirs if run is ours else ours
        if shrunk and (clips := [edit for edit in _own_edits(run, other) if edit.kind == "clipped"]):
            text = f"The {who} clips its gradients, and the other function does not clip them alike."
            return Cause(text, "Clip in both or in neither, once, after the last backward.", clips[0].line)
    if reduction := _reductions(ours, theirs):
        return reduction
    if count > 1 and about(count):
        text = f"The losses of {count} micro-batches are added up, but never divided by {count}."
        return Cause(text, f"Divide each loss by {count}, or use `helpers.accumulate`.", ours.line)
    if size < 1 and (len(divisions) > 1 or (divisions and late)) and (about(1 / count) or not late):
        first, second = divisions[0], late[-1] if late else divisions[-1]
        what = "the gradients are divided" if late else f"then by {1 / divisions[-1].factor:g}"
        text = f"The division is done twice: the loss is divided by {1 / first.factor:g} ({first.line}), "
        return Cause(f"{text}and {what} here.", "Divide once.", second.line)
    if divisions and {loss.reduction for loss in record.losses} == {"sum"} and about(divisions[-1].factor):
        text = f"Summed losses add up by themselves, but each is divided by {1 / size:g}."
        return Cause(text, "Remove the division.", divisions[-1].line)
    if len(divisions) == 1 and about(count * divisions[0].factor):
        divisor = 1 / divisions[0].factor
        text = f"Each loss is divided by {divisor:g}, but {count} micro-batch{'es' * (count > 1)} ran."
        fix = "Divide by the number of micro-batches in this update. An epoch's last one may have fewer."
        return Cause(text, fix, _divisor_set(divisions[0]))
    if late:
        text = "The gradients are rescaled here, after backward."
        return Cause(text, "Divide once, by the count that the reference's mean divides by.", late[-1].line)
    ratio = Fraction(size).limit_denominator(64)
    hint = f" The factor is close to {ratio}." if ratio.denominator > 1 and about(float(ratio)) else ""
    text = f"The two losses are divided by different counts, or one is multiplied by a constant.{hint}"
    return Cause(text, _BY_TOTAL, scalings[-1].line if scalings else ours.line)


def _reductions(ours: Run, theirs: Run) -> Cause | None:
    """A sum on one side and a mean on the other, unless the sum is then divided by the mean's count."""
    if not ours.record.losses or not theirs.record.losses:
        return None
    found, wanted = ours.record.losses[0], theirs.record.losses[0]
    if found.name != wanted.name or {found.reduction, wanted.reduction} != {"sum", "mean"}:
        return None
    text = (
        f"The candidate's `{found.name}` takes a {found.reduction}, and the reference's a {wanted.reduction}."
    )
    scalings = next((call.scalings for call in ours.record.backwards if call.scalings), [])
    if found.reduction == "sum":
        divisor = 1 / math.prod(scaling.factor for scaling in scalings)
        if math.isclose(divisor, wanted.divisor, rel_tol=1e-4):
            return None
        done = f"divided by {divisor:g}" if divisor != 1 else "never divided"
        text += f" The mean is over {wanted.divisor:g} {wanted.counted}, but the sum is {done}."
        return Cause(
            text, f"Divide the sum by {wanted.divisor:g}.", scalings[-1].line if scalings else found.line
        )
    return Cause(text, "Use the same reduction in both.", found.line)


def _own_edits(ours: Run, theirs: Run) -> list[Edit]:
    """Changes after the last backward, of a kind that the other run does not make."""
    kinds = {edit.kind for edit in theirs.record.edits}
    return [e for e in ours.record.edits if e.after == len(ours.record.backwards) and e.kind not in kinds]


def of_interference(ours: Run, theirs: Run) -> Iterator[Cause]:
    """Gradients or weights that are changed between one backward call and the next."""
    count = len(ours.record.backwards)
    shared = {e.kind for e in theirs.record.edits if 0 < e.after < len(theirs.record.backwards)}
    edits = {e.kind: e for e in reversed(ours.record.edits) if 0 < e.after < count and e.kind not in shared}
    if edit := edits.get("stepped"):
        text = "The optimizer steps between micro-batches, so the later ones meet different weights."
        yield Cause(text, "Step once, after the last micro-batch.", edit.line)
    if edit := edits.get("cleared"):
        last = max(e.after for e in ours.record.edits if e.kind == "cleared" and e.after < count)
        text = f"Gradients are cleared between backward calls, which throws away {last} of the {count}."
        yield Cause(text, "Clear the gradients once, before the first micro-batch.", edit.line)
    if edit := edits.get("clipped"):
        text = "Gradients are clipped after each micro-batch, so the early ones are shrunk again and again."
        yield Cause(text, "Clip once, after the last micro-batch.", edit.line)
    elif edit := edits.get("rewritten"):
        text = "Gradients are rescaled or overwritten between backward calls, before their sum is complete."
        yield Cause(text, "Divide, clip or unscale once, after the last micro-batch.", edit.line)


def of_modes(ours: Run, theirs: Run) -> Cause | None:
    modes, wanted = ours.record.modes, theirs.record.modes
    names = [name for name in modes if name in wanted and modes[name][0] != wanted[name][0]]
    if not names:
        return None
    training, line = modes[names[0]]
    found, other = ("training", "eval") if training else ("eval", "training")
    text = f"The candidate runs `{names[0]}` in {found} mode, and the reference runs it in {other} mode."
    return Cause(text, "Call `train()` or `eval()` alike in both.", line)


def of_batch_norm(ours: Run, theirs: Run, model: nn.Module) -> Cause:
    norms = ours.record.norms
    layers = {norm.module for norm in norms}
    names = [name or "model" for name, module in model.named_modules() if module in layers]
    sizes = [_numbers(sorted({norm.size for norm in run.record.norms})) for run in (ours, theirs)]
    text = (
        f"BatchNorm ({names_text(names) or 'a call of `batch_norm`'}) normalises each micro-batch by its own "
        f"statistics: those of {sizes[0]} samples, where the reference has {sizes[1]}."
    )
    fix = "Use GroupNorm or LayerNorm, or put BatchNorm in eval mode with running statistics."
    return Cause(text, fix, _made_at(type(norms[0].module).__name__, norms[0].line))


def of_absence(ours: Run, theirs: Run, missing: list[str]) -> Cause:
    """Why these parameters get no gradient."""
    record, owners = ours.record, [name.rpartition(".")[0] or "model" for name in missing]
    if not record.backwards:
        fix = (
            "Call `loss.backward()` in it. Returning the loss, or `autograd.grad`, leaves nothing in `.grad`."
        )
        return Cause("The candidate never calls backward.", fix, ours.line)
    if cleared := [e for e in record.edits if e.kind == "cleared" and e.after == len(record.backwards)]:
        text = "Gradients are cleared after the last backward call."
        return Cause(text, "Clear them before the first micro-batch instead.", cleared[0].line)
    if set(missing) & set(ours.frozen):
        text = "The candidate sets `requires_grad` to False for them."
        return Cause(text, "Freeze the same parameters in both.", ours.definition)
    if cuts := [line for line, cut in record.checkpoints if cut]:
        text = "No input of this reentrant checkpoint requires grad, so backward never enters it."
        return Cause(text, "Pass `use_reentrant=False`.", cuts[0], BASICS)
    if name := next((o for o in owners if o in record.untracked and o not in record.modes), None):
        text = f"`{name}` runs only with gradients off, as under `no_grad`."
        return Cause(text, "Run it with gradients on.", record.untracked[name])
    if name := next((o for o in owners if o in theirs.record.modes and o not in record.modes), None):
        return Cause(f"The candidate never calls `{name}`.", "Run the same model in both.", ours.line)
    if detached := [line for line in record.detached if line not in theirs.record.detached]:
        text = "This `detach()` cuts the graph, and the reference has no such cut."
        return Cause(
            text, "Remove it, or carry the gradient across the cut with a backward call.", detached[0]
        )
    text = "The candidate's loss is not connected to them."
    fix = "Look for a loss term that is left out, or that passes through `.item()`, `.data` or a new tensor."
    return Cause(text, fix, ours.line)


def of_infinity(ours: Run, theirs: Run) -> Cause:
    if empty := [loss for loss in ours.record.losses if loss.reduction == "mean" and not loss.divisor]:
        return Cause("A micro-batch has no target to count, so its mean is 0/0.", _BY_TOTAL, empty[0].line)
    text = "Something overflows, or is divided by zero, such as a micro-batch's count of real tokens."
    return Cause(text, f"{_BY_TOTAL} In float16, use a GradScaler or bfloat16.", ours.line)


def of_direction(ours: Run, theirs: Run, tolerance: float) -> Cause:
    """Follows the samples: in, through the model, through the loss, and back."""
    found, wanted = ours.record.samples, theirs.record.samples
    moved = outputs_differ(found, wanted, 10 * tolerance if tolerance < 1e-3 else tolerance)
    if cause := _of_coverage(ours, theirs) or (moved is not False and of_modes(ours, theirs)):
        return cause
    if moved:
        text = "The model gives the same sample another output than in the reference."
        if found.sizes != wanted.sizes:
            text += " So a layer mixes the samples of a batch, or keeps state from one call to the next."
        fix = "Look for a mean, softmax or attention along the batch dimension, and for stored state."
        return Cause(text, fix, found.line)
    ratios = weights(found, wanted, tolerance)
    spread = max(ratios) - min(ratios) if ratios else 0
    uneven = bool(ratios) and spread > 3 * tolerance * max(map(abs, ratios or [0]))
    even = bool(ratios) and not uneven
    levels = _levels(ratios or [], tolerance)
    if ratios is not None and not even and levels <= len(found.sizes) + (not ratios):
        effect = f" Samples count from {min(ratios):.3g} to {max(ratios):.3g} times as much as they should."
        if cause := _of_counts(ours, effect) if ratios else _of_counts(ours, ""):
            return cause
        if uneven:
            return Cause(f"The micro-batches are not weighted alike.{effect}", _BY_TOTAL, ours.line)
    if late := _own_edits(ours, theirs) or _own_edits(theirs, ours):
        text = f"Gradients are {late[0].kind} here, and not so in the other function."
        if late[0].kind != "stepped":
            return Cause(text, "Treat the finished gradients alike in both.", late[0].line)
    if ratios is None or uneven:
        line = ours.record.losses[0].line if ours.record.losses else ours.line
        return _of_loss(ours, theirs, line)
    if ours.record.checkpoints:
        text = "The candidate uses checkpoints, and a replay may differ from its forward pass."
        return Cause(text, "Run `helpers.audit` on this step.", ours.record.checkpoints[0][0], BASICS)
    if detached := [line for line in ours.record.detached if line not in theirs.record.detached]:
        text = "This `detach()` cuts a path that the reference's gradient takes."
        return Cause(text, "Remove it, or make the same cut in the reference.", detached[0])
    if even and not ours.record.backwards:
        text = "Each sample's gradient is right, but the parts are not added up as they go into `.grad`."
        return Cause(text, "Add each part to `.grad`, or let `backward()` do so.", ours.line)
    if even:
        text = (
            "Each sample's output and its gradient match the reference's. So likely a term that does not "
            "pass through the output, such as a penalty on the weights, is weighted differently."
        )
        return Cause(text, "Add such a term once per update, or divide it like the rest.", ours.line)
    text = "The cause is unknown: the two runs' samples could not be matched."
    fix = "Check that both use the same data and loss, and that the loss is a sum over single samples."
    return Cause(text, fix, ours.line)


def _levels(ratios: list[float], tolerance: float) -> int:
    """How many different weights there are. Wrong divisions give at most one for each micro-batch."""
    ordered = sorted(ratios)
    return 1 + sum(b - a > 3 * tolerance * abs(b) for a, b in pairwise(ordered))


def _of_coverage(ours: Run, theirs: Run) -> Cause | None:
    found, wanted = ours.record.samples, theirs.record.samples
    total, absent, extra = wanted.seen.total(), wanted.seen - found.seen, found.seen - wanted.seen
    if not found.seen.keys() & wanted.seen.keys():
        return None
    if absent and not extra:
        text = f"{absent.total()} of the reference's {total} samples never reach the model."
        return Cause(text, "Use every micro-batch: look for `drop_last`, `//` or a short range.", found.line)
    if absent or (extra and len({found.seen[key] / wanted.seen[key] for key in wanted.seen}) > 1):
        text = (
            f"The candidate's data is not the reference's: it has {extra.total()} samples that are "
            f"repeated or new, and lacks {absent.total()} of the {total}."
        )
        return Cause(text, "Split the batch so that each sample is in one micro-batch.", found.line)
    if lost := sum(
        wanted.seen[key] for key in wanted.gradients if key in found.outputs and key not in found.gradients
    ):
        text = f"{lost} of the {total} samples run forward, but their loss never reaches a backward call."
        return Cause(text, "Call backward on every micro-batch's loss, inside the loop.", ours.line)
    return None


def _of_counts(ours: Run, effect: str) -> Cause | None:
    """Means over unequal counts, which are then added as if they were equal."""
    sizes, means = (
        ours.record.samples.sizes,
        [loss for loss in ours.record.losses if loss.reduction == "mean"],
    )
    for line in dict.fromkeys(loss.line for loss in means):
        calls = [loss for loss in means if loss.line == line]
        counts = [loss.divisor for loss in calls]
        counted = max((loss.counted for loss in calls), key=len)
        if len(set(counts)) > 1 and (counted not in ("targets", "values") or len(set(sizes)) < 2):
            text = f"Each micro-batch takes a mean over its own {counted}, which come to {_numbers(counts)}."
            return Cause(text + effect, _BY_TOTAL, line)
    if len(set(sizes)) > 1:
        text = f"The micro-batches hold {_numbers(sizes)} samples, and are not weighted by their sizes."
        scalings = ours.record.backwards[-1].scalings if ours.record.backwards else []
        return Cause(text + effect, _BY_TOTAL, scalings[-1].line if scalings else ours.line)
    if effect:
        text = (
            "The micro-batches weigh differently, as when each loss is divided by its own count of tokens, "
            "or is a root or a logarithm of its mean."
        )
        scalings = ours.record.backwards[0].scalings if ours.record.backwards else []
        return Cause(text + effect, _BY_TOTAL, scalings[0].line if scalings else ours.line)
    return None


def _of_loss(ours: Run, theirs: Run, line: Line | None) -> Cause:
    text = "The model's outputs match, but the loss sends other gradients back to them."
    if len(ours.record.samples.sizes) <= len(theirs.record.samples.sizes):
        return Cause(f"{text} So the losses or their targets differ.", "Use the same in both.", line)
    return Cause(
        f"{text} So the loss couples the samples of a batch, as contrastive, Dice and correlation losses "
        "do; or its terms are divided differently; or targets are paired with the wrong samples.",
        "Only a sum over single samples can be split. Otherwise compute the loss on all the outputs at once, "
        "and save memory with checkpoints.",
        line,
    )


def _numbers(values: Sequence[float]) -> str:
    words = [f"{value:.4g}" for value in values]
    return list_text(words if len(words) <= 8 else [*words[:3], "…", *words[-3:]])


def _syntax(line: Line | None) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(line.file))))) if line else []
    except SyntaxError:
        return []


def _made_at(kind: str, called: Line | None) -> Line | None:
    """The line that makes a layer of this class, if the calling file has just one. Otherwise the call."""
    calls = [node for node in _syntax(called) if isinstance(node, ast.Call)]
    numbers = {call.lineno for call in calls if ast.unparse(call.func).rpartition(".")[2] == kind}
    return Line(called.file, numbers.pop()) if called and len(numbers) == 1 else called


def _divisor_set(division: Scaling) -> Line | None:
    """The line of the same function that sets the divisor, if there is just one. Otherwise the division."""
    if (line := division.line) is None:
        return None
    functions = [node for node in _syntax(line) if isinstance(node, ast.FunctionDef)]
    around = [node for node in functions if node.lineno <= line.number <= (node.end_lineno or 0)]
    nodes = list(ast.walk(around[-1])) if around else []
    quotients = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)]
    divisors = {ast.unparse(node.right) for node in quotients if node.lineno == line.number}
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    numbers = [node.lineno for node in stores if node.id in divisors]
    return Line(line.file, numbers[0]) if len(numbers) == 1 else line
