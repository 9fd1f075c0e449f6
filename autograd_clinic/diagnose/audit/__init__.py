"""`audit`: runs a step with and without its checkpoints, and explains any difference.

`recorder` writes down the `passes` of the step's `segments`, and `evidence` makes the `runs`. `divergence`
finds where a replay differs. `replay_causes` and `graph_breaks` name causes, `faults` says what they do to
training, and `verdict` writes the report.
"""

from .verdict import audit

__all__ = ["audit"]
