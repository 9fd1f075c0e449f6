import ast
import re

import nbformat
import pytest

import helpers
from helpers import kit
from helpers.course.build import ROOT, SOURCES, execute, read_lesson
from helpers.course.editions import has_tag, with_solutions

pytestmark = pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)


def committed(source):
    return nbformat.read(ROOT / "notebooks" / f"{source.stem}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def noise(notebook):
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_committed_notebook_is_in_step_with_its_source(source):
    def content(notebook):
        return [(cell.cell_type, cell.source, cell.metadata) for cell in notebook.cells]

    assert content(committed(source)) == content(read_lesson(source)), "run: python -m helpers.course.build"


def test_the_committed_notebook_is_executed_clean_and_readable_on_github(source):
    notebook = committed(source)
    text = nbformat.writes(notebook)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert len(text.encode()) < 2_000_000 and not noise(notebook)
    assert "jupyter.widget" not in text and "not CIFAR-10" not in text
    assert not re.search(r"[\s\"'(](/(home|tmp|work|Users|usr|root)/|[A-Z]:\\\\)|site-packages", text)
    for output in outputs(notebook):
        if "image/png" in output.get("data", {}):
            assert output.metadata["image/png"]["alt"]
    panels = [cell for cell in code if re.search(r"kit\.\w+_panel\(", cell.source)]
    assert all("image/png" in cell.outputs[-1].data for cell in panels)


def test_the_notebook_uses_only_public_names(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("helpers"):
            public = {"helpers": [*helpers.__all__, "kit"], "helpers.kit": kit.__all__}[node.module]
            assert {name.name for name in node.names} <= set(public)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "kit":
            assert node.attr in kit.__all__


def test_run_all_passes_with_the_stubs_and_the_solutions_are_correct(source):
    """One run has both, each solution just after its stub. The data is CIFAR-10 if it is on disk."""
    notebook = read_lesson(source)
    solutions = {cell.id: cell for cell in with_solutions(notebook).cells if has_tag(cell, "solution")}
    notebook.cells = [solutions.get(cell.id, cell) for cell in notebook.cells]
    execute(notebook)
    assert not noise(notebook)
    assert "No error this time" not in str(outputs(notebook))

    def marks(tag):
        return [cell.outputs[-1].data["text/plain"] for cell in notebook.cells if has_tag(cell, tag)]

    assert len(marks("exercise")) == len(solutions) == sum(has_tag(c, "hint") for c in notebook.cells) >= 3
    assert [mark for mark in marks("exercise") if mark.startswith("Correct")] == []
    assert [mark for mark in marks("solution") if not mark.startswith("Correct")] == []
