"""Builds the committed notebooks from `lessons/`: `python -m helpers.course.build [01 ...]`."""

import argparse
import os
import shutil
import sys
import time
from base64 import b64decode, b64encode
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

from autograd_clinic.data import load_cifar10

from . import install_cell
from .editions import fold_answers, has_tag

ROOT = Path(__file__).resolve().parents[2]
SOURCES = sorted((ROOT / "lessons").glob("[0-9]*.py"))
_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
_ASKS_COLAB_FOR_A_GPU = {"accelerator": "GPU", "colab": {"gpuType": "T4"}}
_METADATA = {"kernelspec": _KERNEL, "language_info": {"name": "python"}, **_ASKS_COLAB_FOR_A_GPU}
_PANEL_WIDTH = 900
_CELL_SECONDS = 900  # far more than any cell needs, so that only a hang reaches it


def refresh_setup_cells(sources: list[Path]) -> None:
    """Insert or renew each source's set-up cell. A new lesson takes the link that those beside it have."""
    for source in sources:
        text = source.read_text(encoding="utf-8")
        others = [other.read_text(encoding="utf-8") for other in sorted(source.parent.glob("[0-9]*.py"))]
        link = next(filter(None, map(install_cell.find_link, [text, *others])), None)
        if (fresh := install_cell.refresh_source(text, source.stem, link)) != text:
            source.write_text(fresh, encoding="utf-8", newline="\n")


def read_lesson(source: Path) -> NotebookNode:
    """The learner's notebook for a source, not yet executed."""
    notebook = jupytext.read(source, fmt="py:percent")
    notebook.metadata = nbformat.from_dict(_METADATA)
    notebook.nbformat_minor = 5
    for number, cell in enumerate(cell for cell in notebook.cells if not has_tag(cell, install_cell.TAG)):
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if "tags" in cell.metadata else {})
        cell.id = sha256(f"{source.stem} {number}".encode()).hexdigest()[:8]
    for cell in notebook.cells:
        if has_tag(cell, install_cell.TAG):
            cell.id, cell.metadata = install_cell.TAG, nbformat.from_dict(install_cell.METADATA)
    return fold_answers(notebook)


def execute(notebook: NotebookNode, **settings: str) -> NotebookNode:
    """Run a notebook in this Python, from an empty folder, with `settings` added to its environment."""
    metadata = dict(notebook.metadata)
    with TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=_CELL_SECONDS, record_timing=False, coalesce_streams=True)
        client.km = client.create_kernel_manager()
        client.km.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]  # type: ignore[union-attr]
        client.execute(cwd=folder, env=os.environ | settings)
    notebook.metadata = nbformat.from_dict(metadata)
    return notebook


def _photograph(panels: list[NotebookNode]) -> None:
    """Replace each panel's HTML by a picture, which GitHub can show."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-background-networking", "--disable-component-update"],
        )
        page = browser.new_page(viewport={"width": _PANEL_WIDTH, "height": 200}, device_scale_factor=1.5)
        for output in panels:
            page.set_content(f'<body style="margin:0;font:13px sans-serif">{output.data["text/html"]}')
            output.data["image/png"] = b64encode(page.locator("body").screenshot()).decode()
            output.metadata = {"image/png": {"width": _PANEL_WIDTH, "alt": output.data["text/plain"]}}
        browser.close()


def _shrink(output: NotebookNode) -> None:
    """Keep one copy of a picture, with few colours."""
    picture = Image.open(BytesIO(b64decode(output.data["image/png"]))).convert("RGB")
    smaller = BytesIO()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        smaller, "png", optimize=True
    )
    output.data["image/png"] = b64encode(smaller.getvalue()).decode()
    output.data.pop("text/html", None)


def build(source: Path, folder: Path) -> Path:
    notebook = execute(read_lesson(source), CLINIC_PANEL_PICTURES="1")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    if panels := [output for output in outputs if output.metadata.get("clinic_panel")]:
        _photograph(panels)
    for output in outputs:
        if "image/png" in output.data:
            _shrink(output)
    target = folder / f"{source.stem}.ipynb"
    nbformat.write(notebook, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m helpers.course.build", description=__doc__)
    parser.add_argument("lessons", nargs="*", help="how the lessons' names begin (default: all)")
    parser.add_argument("--sources-only", action="store_true", help="renew the set-up cells, and run nothing")
    arguments = parser.parse_args()
    wanted = tuple(arguments.lessons) or ("",)
    sources = [source for source in SOURCES if source.name.startswith(wanted)]
    if not sources:
        parser.error(f"no lesson begins like that; there are: {', '.join(s.stem for s in SOURCES)}")
    refresh_setup_cells(sources)
    if arguments.sources_only:
        return
    if load_cifar10().source != "cifar10":
        parser.error("the committed notebooks show real CIFAR-10. Set CLINIC_DATA to a folder that has it.")
    for source in sources:
        start = time.perf_counter()
        target = build(source, ROOT / "notebooks")
        print(f"{target.name}: {target.stat().st_size / 1e6:.2f} MB, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
