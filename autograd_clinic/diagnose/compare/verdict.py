"""Decides which runs to make, and whether their gradients are equal, scaled or different."""

import inspect
import math
from dataclasses import replace

import torch
from torch import nn

from ..report import Code, Finding, Report
from ..state import State, Tensors, preserved
from ..tolerance import Difference, differences, distance, tolerance_for
from . import causes
from .causes import Cause
from .runs import Experiment, Function, Run, batch_statistics_off, dropout_off, nudged, other_seed, run


def compare(model: nn.Module, reference: Function, candidate: Function) -> Report:
    """Check that two ways of computing a gradient agree, such as one large batch and its micro-batches.

        report = compare(model, whole_batch, accumulated)

    Each function takes the model and leaves gradients in `.grad`. Both start from the same weights and
    seeds, with no gradients, and may be run several times. The model is left as it was.
    """
    _check("reference", reference)
    _check("candidate", candidate)
    with preserved(model, reference, candidate) as state:
        return _Comparison(model, reference, candidate, state).judge()


def _check(role: str, function: Function) -> None:
    contract = f"{role} must be a function that takes the model and calls backward"
    if not callable(function):
        raise TypeError(f"{contract}, not {type(function).__name__}. Pass the function without calling it.")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise TypeError(f"{contract}. Give it one argument: `def {role}(model):`.") from None
    except ValueError:  # a built-in, with no signature to check
        pass


class _Comparison:
    """`ours` is the candidate's run and `theirs` the reference's, both under the current `experiments`."""

    def __init__(self, model: nn.Module, reference: Function, candidate: Function, state: State) -> None:
        self.model, self.reference, self.candidate, self.state = model, reference, candidate, state
        self.report = Report("compare")
        self.experiments: list[Experiment] = []
        self.condition = ""
        self.theirs, self.ours = self.run(reference), self.run(candidate)
        dtypes = self.ours.record.dtypes | self.theirs.record.dtypes
        dtypes |= {parameter.dtype for parameter in model.parameters()} | _hidden_dtypes(model)
        self.tolerance = tolerance_for(dtypes)
        self.epsilon = max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=1e-7)
        self.rounding: dict[str, float] = {}

    def run(self, function: Function, *more: Experiment) -> Run:
        return run(self.model, function, self.state, *self.experiments, *more)

    def judge(self) -> Report:
        if self.comparable():
            if self.difference():
                self.explain()
            else:
                self.note_equality()
        return self.report

    def comparable(self) -> bool:
        for role, outcome in ("reference", self.theirs), ("candidate", self.ours):
            if (failure := outcome.failure) and failure.out_of_memory:
                self.report.unchecked.append(f"The {role} does not fit in memory. Compare a smaller batch.")
            elif failure:
                fix = "Mend that error, and compare again."
                if "a second time" in failure.text:
                    fix = "Call backward on each micro-batch's own loss, with no graph shared between them."
                cause = Cause(f"The {role} raises “{failure.text}”.", fix, failure.line or outcome.line)
                self.find("step-fails", cause, "", [])
                self.report.unchecked.append(f"The gradients, because the {role} does not finish.")
        if self.report.unchecked:
            return False
        length = _length(self.theirs.gradients)
        if not self.theirs.has_gradient or (length == 0 == _length(self.ours.gradients)):
            self.report.unchecked.append(
                "The reference leaves no gradient in the model's `.grad`, or only zeros, so there is "
                "nothing to compare with. It must call backward on a loss from this model, and not clear "
                "the result."
            )
        elif not math.isfinite(length):
            self.report.unchecked.append("The reference's gradients are NaN or infinite. Mend that first.")
        return not self.report.unchecked

    def difference(self, factor: float = 1.0) -> Difference:
        """Between the candidate's gradients over `factor` and the reference's, apart from rounding."""
        wanted = self.theirs.gradients
        found = self.ours.gradients
        if factor != 1:
            found = {name: g if g is None else _wide(g) / factor for name, g in found.items()}
        gap = differences(found, wanted, self.tolerance)
        wrong = [n for n in gap.wrong if not distance(found[n], wanted[n]) <= self.rounding.get(n, 0)]
        return replace(gap, wrong=wrong, missing=[n for n in gap.missing if distance(None, wanted[n])])

    def note_equality(self) -> None:
        count = sum(gradient is not None for gradient in self.theirs.gradients.values())
        calls = [len(outcome.record.backwards) for outcome in (self.ours, self.theirs)]
        self.report.notes.append(
            f"The gradients of {count} parameter{'s' * (count > 1)} agree up to rounding: they differ by "
            f"{self.difference().error:.1e} of their length. Backward calls: {calls[0]} in the candidate, "
            f"{calls[1]} in the reference."
        )

    def explain(self) -> None:
        if self.factor() is None and (not self.repeatable() or not self.without_randomness()):
            return
        self.without_batch_statistics()
        if self.difference() and self.factor() is None:
            self.measure_rounding()
        if self.precision_may_explain():
            self.report.unchecked.append(
                f"The two run at different precisions, and differ by {self.difference().error:.1%}, which "
                "that alone can explain. Run both at the same precision for a verdict."
            )
        elif self.difference():
            self.blame()
        elif self.report.ok:
            self.note_equality()

    def precision_may_explain(self) -> bool:
        """Where only one run rounds coarsely, a few ReLUs tip the other way, and whole terms differ."""
        gap, precisions = (
            self.difference(),
            {tolerance_for(r.record.dtypes) for r in (self.ours, self.theirs)},
        )
        small = gap.wrong and not gap.missing and gap.error < 3 * self.tolerance
        return bool(small and len(precisions) == 2 and self.factor() is None)

    def changes(self, function: Function, before: Run, *experiments: Experiment) -> bool:
        again = self.run(function, *experiments)
        if again.failure or not again.has_gradient:  # its data may be used up
            return False
        return bool(differences(again.gradients, before.gradients, self.tolerance))

    def repeatable(self) -> bool:
        pairs = ("reference", self.reference, self.theirs), ("candidate", self.candidate, self.ours)
        for role, function, outcome in pairs:
            if self.changes(function, outcome):
                self.report.unchecked.append(
                    f"The {role} is not repeatable: run again from the same state and seeds, it gives other "
                    "gradients. Fetch the batch outside it, and keep no state outside the model."
                )
                return False
        return True

    def is_random(self) -> bool:
        """Whether both runs depend on random numbers, and do not draw the same ones."""
        ours, theirs = self.ours.record, self.theirs.record
        if ours.own_generator and theirs.own_generator:
            return True
        drawn = [(r.samples.sizes, [call.random_state for call in r.backwards]) for r in (ours, theirs)]
        if ours.checkpoints and drawn[0] == drawn[1]:
            return False
        if not self.changes(self.reference, self.theirs, other_seed):
            return False
        return not causes.of_modes(self.ours, self.theirs) and self.ours.has_gradient

    def switch_to(self, experiment: Experiment, condition: str) -> bool:
        theirs, ours = self.run(self.reference, experiment), self.run(self.candidate, experiment)
        if any(r.failure or not 0 < _length(r.gradients) < math.inf for r in (theirs, ours)):
            return False
        self.theirs, self.ours = theirs, ours
        self.experiments.append(experiment)
        self.condition = f"{self.condition} and {condition}" if self.condition else condition
        return True

    def without_randomness(self) -> bool:
        """False if random numbers still stand in the way when dropout is off."""
        if not self.is_random():
            return True
        if self.switch_to(dropout_off, "dropout") and (not self.difference() or not self.is_random()):
            self.report.unchecked.append(
                "The gradients with dropout on: the two functions draw different masks, so those cannot "
                "agree."
                + " With dropout switched off, they do agree." * (not self.difference())
                + " Set the dropout rates to 0 for a full verdict."
            )
            return True
        self.report.unchecked.append(
            "The gradients depend on random numbers, and the two functions draw different ones, so they "
            "cannot be compared. Draw the noise once, outside both, or switch it off."
        )
        for cause in causes.of_interference(self.ours, self.theirs):
            self.find("wrong-gradient", cause, "", [])
        return False

    def without_batch_statistics(self) -> None:
        """Blame BatchNorm where it saw other batches, then switch it off to see what else is wrong."""
        ours, theirs = ([norm.size for norm in r.record.norms] for r in (self.ours, self.theirs))
        gap = self.difference()
        if not ours or not theirs or set(ours) == set(theirs) or not gap.wrong or self.factor() is not None:
            return
        cause, effect = causes.of_batch_norm(self.ours, self.theirs, self.model), self.effect(gap)
        if not self.switch_to(batch_statistics_off, "batch statistics"):
            self.ours = self.theirs
        elif not self.difference():
            effect += " With batch statistics switched off, they agree."
        self.find("wrong-gradient", cause, effect, gap.wrong)

    def measure_rounding(self) -> None:
        """A gradient that is a small difference of large terms has more error than its size suggests."""
        coarse = self.tolerance > 1e-3
        moved = self.run(self.reference, nudged(self.epsilon * (0.5 if coarse else 2)))
        if not moved.failure and moved.has_gradient and math.isfinite(_length(moved.gradients)):
            gaps = {n: distance(moved.gradients[n], g) for n, g in self.theirs.gradients.items()}
            least = 0 if coarse else math.hypot(*gaps.values()) / len(gaps)  # one gap may be small by chance
            self.rounding = {name: max(gap, least) * (2 if coarse else 10) for name, gap in gaps.items()}

    def factor(self) -> float | None:
        """The one number by which all the candidate's gradients are off, if there is one."""
        pairs = [(g, self.theirs.gradients[name]) for name, g in self.ours.gradients.items()]
        products = [
            (_wide(a) * _wide(b).conj()).sum().real for a, b in pairs if a is not None and b is not None
        ]
        factor = float(sum(products)) / (_length(self.theirs.gradients) ** 2 or math.inf)
        if not factor or not math.isfinite(factor) or abs(factor - 1) < self.tolerance:
            return None
        gap = self.difference(factor)
        return None if gap or gap.error > max(abs(factor - 1), abs(1 / factor - 1)) / 2 else factor

    def blame(self) -> None:
        ours, theirs, gap = self.ours, self.theirs, self.difference()
        length = _length(ours.gradients)
        if missing := gap.missing or (gap.wrong if length == 0 else []):
            effect = (
                f"So {len(missing)} of the reference's gradients {'are' if missing[1:] else 'is'} missing."
            )
            self.find("missing-gradient", causes.of_absence(ours, theirs, missing), effect, missing)
        elif not math.isfinite(length):
            effect = "The candidate's gradients are NaN or infinite."
            self.find("wrong-gradient", causes.of_infinity(ours, theirs), effect, gap.wrong)
        elif (factor := self.factor()) is not None:
            cause = causes.of_scale(ours, theirs, factor, self.tolerance)
            lead = f"Every gradient is {float(f'{factor:.5g}'):g} times the reference's{self.proviso()}."
            names = [name for name, gradient in theirs.gradients.items() if gradient is not None]
            self.find("scaled-gradient", cause._replace(text=f"{lead} {cause.text}"), "", names)
        elif extra := [name for name in gap.wrong if theirs.gradients[name] is None]:
            text = "The candidate gives gradients to parameters that get none in the reference."
            fix = "Freeze, detach and add loss terms alike in both."
            self.find("wrong-gradient", Cause(text, fix, ours.line), "", extra)
        else:
            found = list(causes.of_interference(ours, theirs))
            for cause in found or [causes.of_direction(ours, theirs, self.tolerance)]:
                self.find("wrong-gradient", cause, self.effect(gap), gap.wrong)

    def proviso(self) -> str:
        return f", with {self.condition} switched off" if self.condition else ""

    def effect(self, gap: Difference) -> str:
        share = f"{100 * gap.error:.3g}% of" if gap.error < 9.9 else "many times"
        return f"The gradients differ from the reference's by {share} their length{self.proviso()}."

    def find(self, code: Code, cause: Cause, effect: str, parameters: list[str]) -> None:
        message = f"{cause.text} {effect}".strip()
        self.report.findings.append(
            Finding._at(cause.line, code, message, cause.fix, parameters, cause.lesson)
        )


def _length(gradients: Tensors) -> float:
    return math.hypot(*(distance(None, gradient) for gradient in gradients.values()))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _hidden_dtypes(model: nn.Module) -> set[torch.dtype]:
    """A GPU may multiply float32 as TF32, which has the precision of float16. cuDNN does so by default."""
    if not any(parameter.is_cuda for parameter in model.parameters()):
        return set()
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.RNNBase
    cudnn = any(isinstance(module, kinds) for module in model.modules())
    return {torch.float16} if cudnn or torch.get_float32_matmul_precision() != "highest" else set()
