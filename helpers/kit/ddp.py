"""Names from lesson 02."""

from ..course.exercises.ddp import check_distribute, check_distribute_ragged, check_look
from ..display.events import plot_events
from ..display.panels.ddp import ddp_panel
from ..models.tracker import Tracker, TrackFinder, Tracks, tracker_clip
from ..scenarios.ddp import ddp_matrix
from ..scenarios.ddp_events import record_ddp
from ..scenarios.tracks import limit_nested_backward

__all__ = [
    "TrackFinder",
    "Tracker",
    "Tracks",
    "check_distribute",
    "check_distribute_ragged",
    "check_look",
    "ddp_matrix",
    "ddp_panel",
    "limit_nested_backward",
    "plot_events",
    "record_ddp",
    "tracker_clip",
]
