"""`audit`: runs a step with and without its checkpoints, and explains any difference.

`runs` executes the step. `segments` and `passes` record each forward pass and replay. `replays` and `cuts`
find causes in that record, and `verdict` turns them into a report.
"""

from .verdict import audit

__all__ = ["audit"]
