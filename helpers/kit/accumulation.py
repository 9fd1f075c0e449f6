"""Names from lesson 04."""

from ..charts.scatter import plot_tradeoff
from ..exercises.accumulation import check_ragged_backward, check_tight_backward, check_weighted_loss
from ..models.lenet import LeNet
from ..panels.accumulation import accumulation_panel, accumulation_training_panel

__all__ = [
    "LeNet",
    "accumulation_panel",
    "accumulation_training_panel",
    "check_ragged_backward",
    "check_tight_backward",
    "check_weighted_loss",
    "plot_tradeoff",
]
