"""Lesson 06's panel."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_clinic._text import count_text, size_text
from autograd_clinic.fit import fit_memory
from autograd_clinic.memory import track_memory
from autograd_clinic.memory.trace import Trace
from autograd_clinic.render.memory import memory_chart
from autograd_clinic.render.svg import draw_svg
from autograd_clinic.restore import preserved

from .controls import Slider
from .panel import Panel, Progress, View


def budget_panel(model: nn.Module, step: Callable[[], Tensor], optimizer: Optimizer | None = None) -> Panel:
    """Plans for a share of the step's present peak, and shows the planned step. It changes nothing."""

    def measure() -> Trace:
        with preserved(model, step, optimizer):
            for _ in range(2):  # the first step makes the optimizer's state
                with track_memory(model, optimizer) as trace:
                    model.zero_grad()
                    step().backward()
                    if optimizer is not None:
                        optimizer.step()
        return trace

    def run(percent: int, progress: Progress) -> View:
        budget = measure().total_peak * percent // 100
        progress(0.2)
        try:
            plan = fit_memory(model, step, budget, optimizer)
        except ValueError as error:
            progress(1)
            return View(f"No plan fits {size_text(budget)}.", "bad", error=str(error))
        progress(1)
        chart = draw_svg(memory_chart(plan.trace, "Does the planned step fit?", against=("budget", budget)))
        blocks = count_text(len(plan.blocks), "block")
        verdict = (
            f"With {blocks} checkpointed, the step needs {size_text(plan.total_peak)} of {size_text(budget)}."
        )
        return View(verdict, "good", [plan._repr_html_(), chart])

    rows = {"Budget (% of the peak)": [Slider("percent", range(10, 101, 10), 50)]}
    return Panel("Plan for a budget", rows, run, button="Plan")
