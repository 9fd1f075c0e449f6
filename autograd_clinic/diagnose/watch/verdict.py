"""`watch`: listens to a loop, and writes the report when it ends."""

from collections.abc import Iterator

from torch import nn

from ..._interrupts import contextmanager
from ..._text import count_text
from ...observe import listening
from ...observe.source import innermost_frame, is_caller
from ..outcomes import blind_spots
from ..report import Report
from .retention import LEVEL_STEPS
from .steps import Steps

_STEPS_FOR_VERDICT = 8  # the shortest climb that counts, after two steps in which things settle
_STEPS_IF_LEVEL = 3  # enough where nothing at all outlives the next step


@contextmanager
def watch(model: nn.Module) -> Iterator[Report]:
    """Look for memory that piles up, missing gradients and stale graphs in an unchanged training loop.

        with watch(model) as report:
            train()
        print(report)

    The report is filled in when the block ends, also if it ends with an exception.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"watch takes an nn.Module, not {type(model).__name__}. For several models, "
            "write watch(nn.ModuleList([first, second]))."
        )
    report = Report("watch", unchecked=["Anything so far: the report is filled in when the block ends."])
    steps, finished = Steps(model, innermost_frame(is_caller)), False
    try:
        with listening(steps):
            yield report
        finished = True
    finally:
        steps.gradients.close()
        _conclude(report, steps, finished)


def _conclude(report: Report, steps: Steps, finished: bool) -> None:
    report.findings += steps.stale.findings.values()
    if steps.failure:  # what it counted until then would be taken for the whole loop
        report.unchecked[:] = blind_spots(steps)
        return
    steps.live.end_pass()
    if finished:
        steps.growth.check_passes()
    report.findings += steps.growth.findings(finished) + steps.gradients.findings(_STEPS_FOR_VERDICT)
    report.unchecked.clear()
    count = count_text(steps.live.step, "step")
    level = (
        all(one.most_steps <= LEVEL_STEPS for one in steps.live.retentions) and steps.gradients.all_served()
    )
    if steps.live.step >= (_STEPS_IF_LEVEL if level else _STEPS_FOR_VERDICT):
        report.notes.append(f"Watched {count}.")
    else:
        report.unchecked.append(
            f"Growth and missing gradients: the loop finished {count} with a backward pass on this "
            f"thread, and it takes {_STEPS_FOR_VERDICT} to judge them."
        )
    if not finished and not steps.stale.findings:
        report.unchecked.append("The rest of the loop, because an exception ended it.")
