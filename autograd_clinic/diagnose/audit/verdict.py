"""Decides which runs to make, and what they show."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import nn

from ..._text import device_text, names_text, size_text
from ..._torch.checkpoints import checkpoints_off
from ...observe.source import Line
from ..report import Code, Finding, Report
from ..state import State, preserved
from ..tolerance import changed_buffers, differences, tolerance_for
from .cuts import Cause, cut, describe, forgotten, refusal, stash
from .replays import Unmatched, bad_replay, is_recomputation
from .runs import Failure, Run, Step, run_step
from .segments import Survey
from .watchpoint import Watchpoint, sample_of

_BASICS = "01_checkpoint_basics"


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
    with preserved(model, step) as state:
        return _Audit(model, step, state).judge()


class _Audit:
    def __init__(self, model: nn.Module, step: Step, state: State) -> None:
        self.model, self.step, self.state = model, step, state
        self.report = Report("audit")
        survey = Survey(model)
        self.written = self.run(survey.recording())
        self.strays = list(survey.recorder.strays)
        self.tolerance = tolerance_for(survey.recorder.dtypes)
        self.segments = [segment for segment in survey.segments if is_recomputation(segment)]
        self.switchable = [segment for segment in self.segments if not segment.hand_written]
        self.cuts = [cause for segment in survey.segments if (cause := cut(segment))]
        self.cuts += filter(None, (forgotten(segment, self.written.gradients) for segment in self.segments))
        self.unsteady: list[str] = []  # attributes that differ between equal runs, such as timings
        self.replays: list[tuple[Cause, bool]] = []
        for segment in self.segments:
            try:
                self.replays += filter(None, [bad_replay(segment)])
            except Unmatched:
                self.unchecked(
                    f"The backward of {describe(segment)} recomputes, but not in its forward's order."
                )

    def run(self, *contexts: AbstractContextManager[object], probe: bool = False) -> Run:
        return run_step(self.model, self.step, self.state, *contexts, probe=probe)

    def judge(self) -> Report:
        if self.written.failure:
            self.judge_failure(self.written.failure)
            return self.report
        plain = self.plain_run() if self.switchable else None
        if plain is None:
            self.judge_alone(self.cuts, self.replays)
        else:
            self.judge_against(plain)
            by_hand = [replay for replay in self.replays if replay[0].segment.hand_written]
            self.judge_alone([cause for cause in self.cuts if cause.segment.hand_written], by_hand)
        self.judge_buffers(plain)
        self.note_limits()
        return self.report

    def plain_run(self) -> Run | None:
        """The run without checkpoints, if it can be held against the run as written."""
        again = self.run(probe=True)
        if again.failure or self.differs(again, self.written):
            outcome = f"raised “{again.failure.text}”" if again.failure else "gave different results"
            self.unchecked(
                f"The step is not repeatable: run again from the same state and seeds, it {outcome}. So it "
                "cannot be compared with a plain run. Fetch the batch outside `step`, and keep no state "
                "outside the model."
            )
            return None
        self.unsteady = changed_buffers(again.attributes, self.written.attributes, 1e-6)
        plain = self.run(checkpoints_off(), probe=True)
        if plain.failure:
            why = "did not fit in memory" if plain.failure.out_of_memory else f"raised “{plain.failure.text}”"
            self.unchecked(
                f"The run without checkpoints {why}, so gradients were not compared; only the replays were."
                + " Audit a smaller batch." * plain.failure.out_of_memory
            )
            return None
        if again.trace and plain.trace:
            ours, theirs = again.trace, plain.trace
            self.report.notes.append(
                f"On {device_text(ours.device)}, with checkpoints the step's peak is {size_text(ours.peak)}, "
                f"against {size_text(theirs.peak)} without ({ours.peak / max(theirs.peak, 1):.0%}). One run "
                f"of each took {1000 * ours.seconds:,.0f} and {1000 * theirs.seconds:,.0f} ms."
            )
        return plain

    def differs(self, ours: Run, theirs: Run) -> bool:
        losses = changed_buffers({"loss": ours.loss}, {"loss": theirs.loss}, self.tolerance)
        return bool(losses or differences(ours.gradients, theirs.gradients, self.tolerance))

    def judge_against(self, plain: Run) -> None:
        difference = differences(self.written.gradients, plain.gradients, self.tolerance)
        cuts = [cause for cause in self.cuts if not cause.segment.hand_written]
        stashes = [cause for segment in self.switchable if (cause := stash(segment))]
        # Coarse arithmetic can hide a small fault in the gradients that the replay itself shows clearly.
        replays = [
            cause for cause, lasting in self.replays if difference or (lasting and difference.error > 1e-5)
        ]
        replays = [cause for cause in replays if not cause.segment.hand_written]
        if difference.missing:
            lost = set(difference.missing)
            guilty = [cause for cause in cuts if lost & set(cause.segment.forward_pass.parameters)] or cuts
            effect = f"{_count(difference.missing)} no gradient, and would get one without checkpoints."
            if difference.wrong and not replays:
                effect += f" {len(difference.wrong)} more get only a part of theirs."
            self.find("missing-gradient", guilty or replays or stashes, effect, difference.missing)
            if not self.written.connected:
                effect = "The loss has no graph at all, so `backward()` would raise an error."
                self.find("step-fails", guilty, effect, [])
        if replays or (difference.wrong and not difference.missing):
            effect = f"The gradients differ from those without checkpoints by {_share(difference.error)}."
            self.find(
                "wrong-gradient", replays or cuts or stashes, effect, difference.wrong or _parameters(replays)
            )
        if not self.report.findings and plain.connected:
            count = sum(gradient is not None for gradient in plain.gradients.values())
            calls = f"{len(self.switchable)} checkpoint call{'s' * (len(self.switchable) > 1)}"
            self.report.notes.insert(0, f"With {calls}, all {count} gradients equal those of the plain run.")

    def judge_alone(self, cuts: list[Cause], replays: list[tuple[Cause, bool]]) -> None:
        """What the run as written shows by itself."""
        lost = [name for name in _parameters(cuts) if self.written.gradients[name] is None]
        if lost:
            guilty = [cause for cause in cuts if set(lost) & set(cause.segment.forward_pass.parameters)]
            self.find("missing-gradient", guilty, f"{_count(lost)} no gradient, though they are used.", lost)
        if causes := [cause for cause, lasting in replays if lasting]:
            effect = "So the gradients do not belong to the loss that was computed."
            self.find("wrong-gradient", causes, effect, _parameters(causes))

    def judge_buffers(self, plain: Run | None) -> None:
        written = self.written
        drifted = changed_buffers(written.buffers, plain.buffers, min(self.tolerance, 1e-3)) if plain else []
        replayed = {
            name: segment
            for segment in reversed(self.segments)
            for replay in segment.replays
            for name, _ in replay.modules
        }

        def writer(buffer: str) -> str | None:
            owners = [buffer.rsplit(".", depth)[0] for depth in range(1, buffer.count(".") + 1)]
            return next((owner for owner in [*owners, "model"] if owner in replayed), None)

        in_backward = changed_buffers(written.buffers, written.buffers_after_forward, 0)
        drifted += [name for name in in_backward if name not in drifted and writer(name)]
        if drifted and self.segments:
            segment = replayed.get(writer(drifted[0]) or "", self.segments[0])
            cause = Cause(
                f"The replay of {describe(segment)} repeats the side effects of its forward pass.",
                "Keep that layer outside the checkpoint, or give the replay spare copies of the buffers "
                "through `context_fn`.",
                segment.line,
                segment,
            )
            self.find("buffer-drift", [cause], "So each step updates buffers twice.", drifted)
        elif not self.report.findings and (names := self.advanced_twice(plain)):
            segment = replayed.get(writer(names[0]) or "", self.segments[0])
            cause = Cause(
                f"The replay of {describe(segment)} updates {names_text(names)} again.",
                "Return what the update needs from the checkpoint, and make the update outside it.",
                segment.line,
                segment,
            )
            self.find("buffer-drift", [cause], "So it advances twice in each step.", names)

    def advanced_twice(self, plain: Run | None) -> list[str]:
        """Running state outside buffers, but not a value of the forward pass that is stored again."""
        if plain is None:
            return []
        ours = self.written.attributes
        in_backward = changed_buffers(ours, self.written.attributes_after_forward, min(self.tolerance, 1e-3))
        unlike_plain = changed_buffers(ours, plain.attributes, min(self.tolerance, 1e-3))
        stamps = [item for segment in self.segments for item in segment.forward_pass.stamps.items()]

        def seen_in_forward(name: str) -> bool:
            if (value := ours.get(name)) is None:
                return True
            texts = {sample_of(value)}
            if value.ndim == 0:
                texts |= {repr(value.item()), repr(value.item()).removesuffix(".0")}
            last = "." + name.rpartition(".")[2]
            return any(
                (s.sample if s.is_tensor else s.detail) in texts for p, s in stamps if p.endswith(last)
            )

        return [
            n for n in in_backward if n in unlike_plain and n not in self.unsteady and not seen_in_forward(n)
        ]

    def judge_failure(self, failure: Failure) -> None:
        if failure.bad_arguments:
            message = f"`checkpoint` refuses its arguments: “{failure.text}”."
            fix = "Pass `use_reentrant=False`, which takes keyword arguments and `context_fn`."
            self.report.findings.append(Finding._at(failure.line, "step-fails", message, fix, [], _BASICS))
            return
        plain = None if failure.out_of_memory else self.run(checkpoints_off())
        causes = [cause for cause, _ in self.replays]
        if known := refusal(failure, self.segments):
            causes = [*causes, known] if "a second time" in failure.text else [known]
        what = f"{'Backward' if failure.in_backward else 'The step'} raises “{failure.text}”."
        if failure.runaway:
            what = "Backward would never end, and was stopped: a replay leads back to its own checkpoint."
            causes = [replace(cause, fix=f"{cause.fix} Pass `use_reentrant=False`.") for cause in causes]
        if failure.out_of_memory:
            self.unchecked("The step as written does not fit in memory. Audit a smaller batch.")
        elif (
            plain
            and plain.failure
            and not plain.failure.out_of_memory
            and not (causes and self.by_hand(causes))
        ):
            message = f"{what} It fails without checkpoints too, so they are not the cause."
            fix = "Mend that error, and audit again."
            self.report.findings.append(Finding._at(failure.line, "step-fails", message, fix, [], _BASICS))
            self.unchecked("Gradients and buffers, because the step does not finish.")
        else:
            works = " Without checkpoints it works." if plain and not plain.failure else ""
            self.find("step-fails", causes or self.cuts, what + works, _parameters(causes), failure)

    @staticmethod
    def by_hand(causes: list[Cause]) -> bool:
        return any(cause.segment.hand_written for cause in causes)

    def note_limits(self) -> None:
        if self.strays:
            self.unchecked(
                f"{names_text(self.strays)} ran during backward, by a mechanism that audit cannot follow."
            )
        elif not self.segments and not self.report.findings:
            asleep = not all(module.training for module in self.model.modules())
            self.unchecked(
                "No checkpoint ran with gradients enabled, so there was nothing to compare."
                + " Some of the model is in eval mode, and many models checkpoint only after `train()`."
                * asleep
            )
        elif not self.report.findings and all(
            gradient is None for gradient in self.written.gradients.values()
        ):
            self.unchecked("No parameter of the model gets a gradient from this step, so none was compared.")
        elif not all(g is None or g.is_sparse or g.isfinite().all() for g in self.written.gradients.values()):
            self.unchecked("Some gradients are NaN or infinite, and such values cannot be compared.")
        elif self.report.ok and len(self.switchable) < len(self.segments):
            self.report.notes.append("Each hand-written replay repeats its forward pass.")

    def find(
        self,
        code: Code,
        causes: list[Cause],
        effect: str,
        parameters: list[str],
        failure: Failure | None = None,
    ) -> None:
        """One finding for each line that is to blame."""
        if not causes:
            line = (failure and failure.line) or next((segment.line for segment in self.segments), None)
            message = f"{effect} No replay differs from its forward pass, so the cause is unknown."
            fix = "Pass `use_reentrant=False`, and audit one checkpoint at a time to find the one at fault."
            self.report.findings.append(Finding._at(line, code, message, fix, parameters, _BASICS))
        distinct: dict[object, Cause] = {}
        for cause in causes:
            distinct.setdefault((cause.line, cause.fix), cause)
        for cause in list(distinct.values())[: 1 if code == "step-fails" else 3]:
            changing = self.line_that_changes(cause.segment.number, cause.watch) if cause.watch else None
            line = changing or cause.line
            finding = Finding._at(line, code, f"{cause.text} {effect}", cause.fix, parameters, cause.lesson)
            if all(
                (f.code, f.line, f.fix) != (code, finding.line, finding.fix) for f in self.report.findings
            ):
                self.report.findings.append(finding)

    def line_that_changes(self, segment: int, target: str) -> Line | None:
        watchpoint = Watchpoint(segment, target)
        self.run(Survey(self.model, watchpoint).recording(), watchpoint.tracing())
        return watchpoint.found

    def unchecked(self, text: str) -> None:
        if text not in self.report.unchecked:
            self.report.unchecked.append(text)


def _parameters(causes: Iterable[Cause]) -> list[str]:
    return list({name: None for cause in causes for name in cause.segment.forward_pass.parameters})


def _count(names: list[str]) -> str:
    return "1 parameter gets" if len(names) == 1 else f"{len(names)} parameters get"


def _share(error: float) -> str:
    return f"{100 * error:.3g}% of their length" if error < 10 else "many times their length"
