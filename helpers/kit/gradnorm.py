"""Names from lesson 03."""

from ..charts.bars import plot_bars
from ..exercises.gradnorm import check_lean_norms, check_logged_step, check_subtracted_norms
from ..models.multitask import MultiTaskNet, ToyTasks
from ..panels.gradnorm import gradnorm_panel

__all__ = [
    "MultiTaskNet",
    "ToyTasks",
    "check_lean_norms",
    "check_logged_step",
    "check_subtracted_norms",
    "gradnorm_panel",
    "plot_bars",
]
