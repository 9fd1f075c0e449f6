"""Turns a function that judges an answer into a check that never interrupts Run All."""

import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Literal, ParamSpec

import torch

from autograd_clinic._text import device_text, list_text, shorten, size_text
from autograd_clinic.observe.source import Line
from autograd_clinic.render import markup

from .._device import lesson_device
from ..scenarios.gradients import Gradients, gradient_error, same_gradients

P = ParamSpec("P")

# Correct answers may add numbers up in another order. The mistakes that the checks look for are far larger.
RTOL, _ATOL = 1e-3, 1e-4
# Factors over the solution's peak: for answers that differ from it in detail, and for those that match it.
SLACK, TIGHT_SLACK = 1.1, 1.05

_HEADINGS: dict[str, tuple[str, markup.Tone]] = {
    "passed": ("Correct", "good"),
    "failed": ("Not yet", "bad"),
    "unwritten": ("Your turn", "neutral"),
}


class Wrong(Exception):
    """The answer ran, and this is what is wrong with it."""


@dataclass(frozen=True, repr=False)
class Mark:
    status: Literal["passed", "failed", "unwritten"]
    message: str

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        return f"{_HEADINGS[self.status][0]}. {self.message}"

    def _repr_html_(self) -> str:
        heading, tone = _HEADINGS[self.status]
        return markup.box(heading, self.message, tone=tone)


def check(judge: Callable[P, str]) -> Callable[P, Mark]:
    """`judge` returns its praise or raises `Wrong`. It runs seeded, and leaves the random state as it was."""

    @wraps(judge)
    def marked(*args: P.args, **kwargs: P.kwargs) -> Mark:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            try:
                return Mark("passed", judge(*args, **kwargs))
            except Wrong as wrong:
                return Mark("failed", str(wrong))
            except NotImplementedError:
                return Mark("unwritten", "Replace the `raise` line with your code, and run this cell again.")
            except Exception as error:
                return Mark("failed", _describe(error, args))

    return marked


def _describe(error: Exception, answers: tuple[object, ...]) -> str:
    files = {answer.__code__.co_filename for answer in answers if hasattr(answer, "__code__")}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f" ({Line(frames[-1].filename, frames[-1].lineno or 0)})" if frames else ""
    return f"Running your code raised `{type(error).__name__}`{where}: {shorten(error)}"


def require_output(found: object, expected: torch.Tensor, what: str = "logits") -> torch.Tensor:
    if not isinstance(found, torch.Tensor):
        raise Wrong(f"Your function returned `{type(found).__name__}`. Return the {what}, a tensor.")
    if found.shape != expected.shape:
        raise Wrong(f"Your result has shape {list(found.shape)}; the {what} have {list(expected.shape)}.")
    if not torch.allclose(found, expected, rtol=RTOL, atol=_ATOL):
        raise Wrong(
            f"Your {what} differ from the plain model's. Compare the two forward passes, line by line."
        )
    return found


def require_gradients(found: Gradients, reference: Gradients, *, if_missing: str, if_wrong: str) -> None:
    missing = [name for name in reference if found[name] is None and reference[name] is not None]
    if missing:
        owners = list(dict.fromkeys(".".join(name.split(".")[:-1][:2]) or name for name in missing))
        raise Wrong(f"No gradient reaches {list_text([f'`{owner}`' for owner in owners])}. {if_missing}")
    if not same_gradients(found, reference):
        raise Wrong(
            f"The gradients are off by {gradient_error(found, reference):.1%} of their size. {if_wrong}"
        )


def require_saving(peak: int, plain_peak: int, most: float, advice: str) -> str:
    figures = (
        f"the peak on {device_text(lesson_device())} is {size_text(peak)}, "
        f"{peak / plain_peak:.0%} of the plain step's {size_text(plain_peak)}"
    )
    if peak > most * plain_peak:
        raise Wrong(f"The gradients are right, but {figures}. The target is {most:.0%}. {advice}")
    return f"The gradients equal the plain model's, and {figures}."
