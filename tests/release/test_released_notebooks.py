"""Learners keep their copies. `ed334ef/` has that release's notebooks, without prose and outputs."""

from pathlib import Path

import nbformat
import pytest
from notebook_run import add_solutions, assert_runs_and_marks_rightly

from helpers.course.build import SOURCES, read_lesson

pytestmark = pytest.mark.slow

RELEASED = sorted(Path(__file__).with_name("ed334ef").glob("[0-9]*.json"))


def code_of(notebook):
    return [cell.source for cell in add_solutions(notebook).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_notebook_runs_unchanged(path):
    if code_of(nbformat.read(path, as_version=4)) in [code_of(read_lesson(source)) for source in SOURCES]:
        pytest.skip("its code is still the lesson's, which tests/course/test_notebooks.py runs")
    assert_runs_and_marks_rightly(nbformat.read(path, as_version=4))
