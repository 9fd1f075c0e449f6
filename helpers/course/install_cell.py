"""Writes the set-up cell and the Colab badge, into a lesson's source or into its notebook."""

import re
from copy import deepcopy
from dataclasses import dataclass

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from autograd_clinic.cli.errors import CommandError

from .editions import has_tag

TAG = "setup"
# The first key folds the cell on Colab, and the second in JupyterLab.
METADATA = {"cellView": "form", "jupyter": {"source_hidden": True}, "tags": [TAG]}

_CELL = """\
# @title Set-up: run this cell first. It installs the course on Colab, and nothing anywhere else.
def set_up(course):
    import importlib.util
    import subprocess
    import sys

    class SetUpError(Exception):
        def _render_traceback_(self):  # show the message alone
            return str(self).splitlines()

    if not importlib.util.find_spec("autograd_clinic"):
        if "google.colab" not in sys.modules:
            raise SetUpError("This kernel lacks the course. Use `python start.py` or `autograd-clinic lab`.")
{prepare}
        print("Installing the course...", flush=True)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", course]
        if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SetUpError(f"{{pip.stderr}}\\nCould not install the course from {{course}}")
        importlib.invalidate_caches()
    if problem := importlib.import_module("autograd_clinic.course.set_up").finish():
        raise SetUpError(problem)


set_up(course={course})  # fmt: skip"""

_NEEDS_ADDRESS = """\
        if not course:
            raise SetUpError("On Colab, use a notebook written by `autograd-clinic export colab FOLDER`.")"""

_UNPACKS = """\
        import base64
        import lzma
        import pathlib
        import tempfile

        wheel = pathlib.Path(tempfile.mkdtemp(), "{name}")
        wheel.write_bytes(lzma.decompress(base64.b64decode(course)))
        course = str(wheel)"""

_MARKER = f'# %% tags=["{TAG}"]'
_COLAB = "https://colab.research.google.com"
_BADGE = r"\[!\[Open in Colab\]\(.*\)"


@dataclass(frozen=True)
class Link:
    """The course's place on GitHub. Both parts end up in code and in addresses, so both are checked."""

    repository: str
    ref: str = "main"

    def __post_init__(self) -> None:
        name = r"[A-Za-z0-9][A-Za-z0-9-]{0,38}/(?!\.+$)[\w.-]{1,100}(?<!\.git)"
        if not re.fullmatch(name, self.repository, re.ASCII):
            raise CommandError(
                f"{self.repository!r} is not a GitHub repository's name. "
                "Write OWNER/REPO: the two words after github.com/ in its address, without .git."
            )
        part = r"\w[\w.-]*(?<!\.)(?<!\.lock)"
        if ".." in self.ref or not re.fullmatch(rf"{part}(/{part})*", self.ref, re.ASCII):
            raise CommandError(
                f"{self.ref!r} cannot be used as --ref. Name a branch, a tag or a commit, "
                "made of letters, digits and . _ - /, such as main or v1.0."
            )

    @property
    def install_source(self) -> str:
        return f"git+https://github.com/{self.repository}.git@{self.ref}"

    def colab_address(self, lesson: str) -> str:
        return f"{_COLAB}/github/{self.repository}/blob/{self.ref}/notebooks/{lesson}.ipynb"

    def badge(self, lesson: str) -> str:
        return f"[![Open in Colab]({_COLAB}/assets/colab-badge.svg)]({self.colab_address(lesson)})"


def find_link(source: str) -> Link | None:
    """The link that a lesson's source holds."""
    found = re.search(r'^set_up\(course="git\+https://github\.com/(.+?)\.git@(.+)"\)', source, re.MULTILINE)
    return Link(*found.groups()) if found else None


def code(link: Link | None) -> str:
    return _CELL.format(prepare=_NEEDS_ADDRESS, course=f'"{link.install_source}"' if link else "None")


def code_with_wheel(name: str, packed: str) -> str:
    """The cell that carries the course, as a wheel that has been through lzma and base64."""
    return _CELL.format(prepare=_UNPACKS.format(name=name), course=f'"""\n{packed}"""')


def refresh_source(text: str, lesson: str, link: Link | None) -> str:
    """A source with today's set-up cell as its first code cell, and with a badge if there is a link."""
    cells = [cell for cell in re.split(r"(?m)^(?=# %%)", text) if cell and not cell.startswith(_MARKER)]
    is_code = [cell.startswith("# %%") and not cell.startswith("# %% [markdown]") for cell in cells]
    cells.insert([*is_code, True].index(True), f"{_MARKER}\n{code(link)}\n\n")
    text = re.sub(rf"(?m)^#\n# {_BADGE}\n", "", "".join(cells))
    return re.sub(r"(?m)^# # .*\n", rf"\g<0>#\n# {link.badge(lesson)}\n", text, count=1) if link else text


def refresh_notebook(notebook: NotebookNode, lesson: str, link: Link | None) -> NotebookNode:
    """The same change to a notebook, whose outputs stay."""
    notebook = deepcopy(notebook)
    cells = notebook.cells
    if not any(has_tag(cell, TAG) for cell in cells):
        first = [*(cell.cell_type for cell in cells), "code"].index("code")
        cells.insert(first, new_code_cell(id=TAG, metadata=deepcopy(METADATA)))
    setup_of(notebook).source = code(link)
    opening = cells[0]
    opening.source = re.sub(rf"\n\n{_BADGE}", "", opening.source)
    if link and opening.cell_type == "markdown":
        opening.source = re.sub(r"(?m)^# .*", rf"\g<0>\n\n{link.badge(lesson)}", opening.source, count=1)
    return notebook


def setup_of(notebook: NotebookNode) -> NotebookNode:
    return next(cell for cell in notebook.cells if has_tag(cell, TAG))
