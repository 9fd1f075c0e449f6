"""Names from lesson 03."""

from ..course.exercises.gradnorm import check_lean_norms, check_logged_step, check_subtracted_norms
from ..display.bars import plot_bars
from ..display.panels.gradnorm import gradnorm_panel
from ..models.multitask import MultiTaskNet, ToyTasks

__all__ = [
    "MultiTaskNet",
    "ToyTasks",
    "check_lean_norms",
    "check_logged_step",
    "check_subtracted_norms",
    "gradnorm_panel",
    "plot_bars",
]
