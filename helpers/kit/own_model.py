"""Names from lesson 06."""

from ..exercises.diagnosis import check_script, reveal
from ..exercises.own_model import check_first_patient, check_second_patient, check_third_patient
from ..expected import allow_error
from ..panels.budget import budget_panel

__all__ = [
    "allow_error",
    "budget_panel",
    "check_first_patient",
    "check_script",
    "check_second_patient",
    "check_third_patient",
    "reveal",
]
