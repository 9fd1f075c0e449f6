"""Names from lesson 04."""

from ..course.exercises.accumulation import check_ragged_backward, check_tight_backward, check_weighted_loss
from ..display.panels.accumulation import accumulation_panel, accumulation_training_panel
from ..display.scatter import plot_tradeoff
from ..models.lenet import LeNet

__all__ = [
    "LeNet",
    "accumulation_panel",
    "accumulation_training_panel",
    "check_ragged_backward",
    "check_tight_backward",
    "check_weighted_loss",
    "plot_tradeoff",
]
