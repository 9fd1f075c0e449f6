"""The reading edition: static pages that load nothing and run no script."""

import re
from base64 import b64decode
from html import escape
from pathlib import Path

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from autograd_clinic.render.markup import png_image, svg_image

from .editions import has_tag, title
from .install_cell import TAG, refresh_notebook
from .maths import formula

_COURSE = "Autograd Clinic"
_WELCOME = (
    "<p>A course on why saving memory in PyTorch breaks training, and how to find the cause.</p>"
    "<p>This is the reading edition. Every figure comes from a real run of the code above it. "
    "The panels are pictures here; to work them and to try the exercises, use the notebooks.</p>"
)


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return formula(body.replace(r"\sum", r"\Sigma"))  # a full-size sum would push the lines apart

    def block_math(self, body: str) -> str:
        return f'<span class="formula">{formula(body)}</span>'


def pages(notebooks: dict[str, NotebookNode]) -> dict[str, str]:
    """The index and a page for each lesson, by file name."""
    links = [f'href="{lesson}.html">{escape(title(notebook))}' for lesson, notebook in notebooks.items()]
    result, entries = {}, []
    for number, (lesson, notebook) in enumerate(notebooks.items()):
        cells = refresh_notebook(notebook, lesson, link=None).cells  # a badge would need the network
        body = "\n".join(_cell(cell) for cell in cells if not has_tag(cell, TAG))
        before = f'<a rel="prev" {links[number - 1]}</a>' if number else "<span></span>"
        after = f'<a rel="next" {links[number + 1]}</a>' if number + 1 < len(links) else "<span></span>"
        nav = f'<nav>{before}<a href="index.html">Contents</a>{after}</nav>'
        result[f"{lesson}.html"] = _page(f"{title(notebook)} | {_COURSE}", f"{nav}<main>{body}</main>{nav}")
        sections = "".join(
            f'<li><a href="{lesson}.html#{anchor}">{heading}</a></li>'
            for anchor, heading in re.findall(r'<h2 id="([^"]*)">(.*?)<a class="anchor-link"', body)
        )
        entries.append(f'<h2><a {links[number]}</a></h2><ul class="sections">{sections}</ul>')
    index = f"<main><h1>{_COURSE}</h1>{_WELCOME}{''.join(entries)}</main>"
    return {"index.html": _page(_COURSE, index)} | result


def _page(heading: str, body: str) -> str:
    style = Path(__file__).with_name("reading.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(heading)}</title><style>{style}</style></head>\n<body>{body}</body></html>\n"
    )


def _cell(cell: NotebookNode) -> str:
    renderer = _Renderer(escape=False)
    if cell.cell_type == "markdown":
        text = re.sub(r"(\]\(\d\w+)\.ipynb", r"\1.html", cell.source)
        return f'<div class="prose">{MarkdownWithMath(renderer=renderer).render(text)}</div>'
    shown = [] if has_tag(cell, "exercise") else cell.get("outputs", [])  # a stub only asks to be run again
    outputs = "".join(f'<div class="output">{_output(output)}</div>' for output in shown)
    return renderer.block_code(cell.source, "python") + outputs


def _output(output: NotebookNode) -> str:
    data = output.get("data", {})
    text = output.get("text") or data.get("text/plain", "")
    if "image/png" in data:
        about = output.metadata.get("image/png", {})
        return png_image(b64decode(data["image/png"]), about.get("alt", text), about.get("width"))
    if "image/svg+xml" in data:
        return svg_image(data["image/svg+xml"], text)
    return data.get("text/html") or f"<pre>{escape(text)}</pre>"
