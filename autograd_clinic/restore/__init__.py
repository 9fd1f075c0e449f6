"""Lets an instrument run the user's step several times, and leaves everything as it was found."""

from .reruns import check_model, preserved, rerun, rerun_compiled
from .snapshot import Refused, Snapshot

__all__ = ["Refused", "Snapshot", "check_model", "preserved", "rerun", "rerun_compiled"]
