"""`audit`: turns the evidence into a report."""

from dataclasses import replace

from torch import nn

from ..._text import count_text, names_text
from ...observe import CheckpointsOff
from ...observe.source import Line
from ...restore import preserved
from ..outcomes import FREED_GRAPH, Failure
from ..report import Finding, Report
from ..rules import BASICS, distinct
from .evidence import Evidence
from .faults import Fault, attributes_updated_twice, fault_rule, parameters_of
from .graph_breaks import NON_REENTRANT, Cause, Refusal, refusal_rule
from .runs import Step

_MOST_LINES = 3  # blamed for one fault. Each may cost a run, and more are usually the same mistake again.


def audit(model: nn.Module, step: Step) -> Report:
    """Check that a step's checkpoints change nothing but memory and time.

        report = audit(model, lambda: loss_fn(model(x), y))

    `step()` runs the forward pass and returns the loss. It is run as written, and again with every
    checkpoint turned into a plain call. The model and the random state are left as they were.
    """
    if not callable(step):
        raise TypeError(
            f"step must be a function that returns the loss, not {type(step).__name__}. "
            "Write audit(model, lambda: loss_fn(model(x), y))."
        )
    with preserved(model, step) as snapshot:
        seen, findings = Evidence(model, step, snapshot), []
        if seen.is_whole:
            findings = _judge_failure(seen, seen.written.failure) if seen.written.failure else _judge(seen)
    return Report(
        "audit",
        distinct(findings, lambda f: (f.code, f.line, f.fix)),
        list(dict.fromkeys(seen.unchecked)),
        seen.notes,
    )


def _judge(seen: Evidence) -> list[Finding]:
    faults = fault_rule.all(seen) or list(filter(None, [attributes_updated_twice(seen)]))
    only_drift = all(fault.code == "buffer-drift" for fault in faults)
    if seen.plain and seen.plain.connected and only_drift:
        count = sum(gradient is not None for gradient in seen.plain.gradients.values())
        calls = count_text(len(seen.switchable), "checkpoint call")
        seen.notes.insert(0, f"With {calls}, all {count} gradients equal those of the plain run.")
    if limit := _limit(seen, found_nothing=not faults):
        seen.unchecked.append(limit)
    elif not faults and not seen.unchecked and len(seen.switchable) < len(seen.segments):
        seen.notes.append("Each hand-written replay repeats its forward pass.")
    return [finding for fault in faults for finding in _findings(seen, fault)]


def _limit(seen: Evidence, found_nothing: bool) -> str | None:
    """What keeps this step from a full verdict."""
    gradients = [gradient for gradient in seen.written.gradients.values() if gradient is not None]
    if seen.strays:
        return f"{names_text(seen.strays)} ran during backward, by a mechanism that audit cannot follow."
    if found_nothing and not seen.segments:
        text = "No checkpoint ran with gradients enabled, so there was nothing to compare."
        if not all(module.training for module in seen.model.modules()):
            text += " Some of the model is in eval mode, and many models checkpoint only after `train()`."
        return text
    if found_nothing and not gradients:
        return "No parameter of the model gets a gradient from this step, so none was compared."
    if not all(gradient.is_sparse or gradient.isfinite().all() for gradient in gradients):
        return "Some gradients are NaN or infinite, and such values cannot be compared."
    return None


def _judge_failure(seen: Evidence, failure: Failure) -> list[Finding]:
    if failure.bad_arguments:
        message = f"`checkpoint` refuses its arguments: “{failure.text}”."
        fix = "Pass `use_reentrant=False`, which takes keyword arguments and `context_fn`."
        return [Finding._at(failure.line, "step-fails", message, fix, [], BASICS)]
    if failure.out_of_memory:
        seen.unchecked.append("The step as written does not fit in memory. Audit a smaller batch.")
        return []
    causes, plain = _causes_of(seen, failure), seen.run(CheckpointsOff()).failure
    effect = f"{'The step' if seen.written.loss is None else 'Backward'} raises “{failure.text}”."
    if failure.runaway:
        effect = "Backward would never end, and was stopped: a replay leads back to its own checkpoint."
    if plain and not plain.out_of_memory and not any(cause.segment.hand_written for cause in causes):
        seen.unchecked.append("Gradients and buffers, because the step does not finish.")
        message = f"{effect} It fails without checkpoints too, so they are not the cause."
        return [
            Finding._at(failure.line, "step-fails", message, "Fix that error, and audit again.", [], BASICS)
        ]
    if not plain:
        effect += " Without checkpoints it works."
    return _findings(
        seen, Fault("step-fails", causes or seen.breaks, effect, parameters_of(causes)), failure.line
    )


def _causes_of(seen: Evidence, failure: Failure) -> list[Cause]:
    causes = [cause for cause, _ in seen.bad_replays]
    if known := refusal_rule.first(Refusal(failure.text, seen.segments)):
        causes = [*causes, known] if FREED_GRAPH in failure.text else [known]
    return [replace(c, fix=f"{c.fix} {NON_REENTRANT}") for c in causes] if failure.runaway else causes


def _findings(seen: Evidence, fault: Fault, raised_at: Line | None = None) -> list[Finding]:
    """One for each line that is to blame."""
    code, causes, effect, parameters, _ = fault
    if not causes:
        line = raised_at or next((segment.line for segment in seen.segments), None)
        message = f"{effect} No replay differs from its forward pass, so the cause is unknown."
        fix = "Pass `use_reentrant=False`, and audit one checkpoint at a time to find the one at fault."
        return [Finding._at(line, code, message, fix, parameters, BASICS)]
    findings = []
    blamed = distinct(causes, lambda cause: (cause.line, cause.fix))
    for cause in blamed[: 1 if code == "step-fails" else _MOST_LINES]:
        line = (
            seen.line_that_changes(cause.segment.number, cause.watch) if cause.watch else None
        ) or cause.line
        own, outcome = parameters, effect
        if len(blamed) > 1 and fault.effect_on:
            own = _share_of(cause, fault)
            outcome = fault.effect_on(own)
        findings.append(Finding._at(line, code, f"{cause.text} {outcome}", cause.fix, own, cause.lesson))
    return findings


def _share_of(cause: Cause, fault: Fault) -> list[str]:
    """The harmed parameters, less those that lie inside another line's checkpoints only."""
    inside = set(parameters_of(other for other in fault.causes if other.line == cause.line))
    elsewhere = set(parameters_of(fault.causes)) - inside
    return [name for name in fault.parameters if name not in elsewhere] or fault.parameters
