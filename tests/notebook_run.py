"""Runs a learner's notebook with each solution just after its stub, and checks every mark."""

from helpers.course.build import execute
from helpers.course.editions import has_tag, with_solutions


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def noise(notebook):
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def add_solutions(notebook):
    solutions = {cell.id: cell for cell in with_solutions(notebook).cells if has_tag(cell, "solution")}
    notebook.cells = [solutions.get(cell.id, cell) for cell in notebook.cells]
    return notebook


def assert_runs_and_marks_rightly(notebook):
    """The data is CIFAR-10 if it is on disk."""
    execute(add_solutions(notebook))
    assert not noise(notebook)
    assert "No error this time" not in str(outputs(notebook))

    def marks(tag):
        return [cell.outputs[-1].data["text/plain"] for cell in notebook.cells if has_tag(cell, tag)]

    assert len(marks("exercise")) == len(marks("solution")) >= 3
    assert [mark for mark in marks("exercise") if mark.startswith("Correct")] == []
    assert [mark for mark in marks("solution") if not mark.startswith("Correct")] == []
