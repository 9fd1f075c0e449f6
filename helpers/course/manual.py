"""The manual's pages, for the HTML editions."""

import re
from pathlib import Path
from typing import Any

import mistune

_NAME = r"[a-z_]+"


class _Renderer(mistune.HTMLRenderer):
    def heading(self, text: str, level: int, **_: Any) -> str:
        """With the anchor that GitHub gives it, which the pages link to."""
        anchor = re.sub(r"<[^>]*>|&\w+;|[^\w -]", "", text.lower()).replace(" ", "-")
        return f'<h{level} id="{anchor}">{text}</h{level}>\n'

    def link(self, text: str, url: str, title: str | None = None) -> str:
        url = re.sub(rf"^({_NAME})\.md", r"manual-\1.html", url)
        return super().link(text, re.sub(r"^\.\./notebooks/(\w+)\.ipynb", r"\1.html", url), title)


def manual() -> dict[str, tuple[str, str]]:
    """Each page's title and HTML, by its file name. An installed package has them inside it."""
    here = Path(__file__).resolve().parent
    folder = here / "docs" if (here / "docs").is_dir() else here.parents[1] / "docs"
    render, pages = mistune.create_markdown(renderer=_Renderer(escape=True), plugins=["table"]), {}
    for path in sorted(folder.glob("*.md")):
        text = path.read_text(encoding="utf-8")
        title = text.partition("\n")[0].removeprefix("# ").replace("`", "")
        pages[f"manual-{path.stem}.html"] = title, f'<div class="prose">{render(text)}</div>'
    return pages


def link_to_manual(markdown: str) -> str:
    """A lesson names a page by its path, since a learner's copy of the notebook has no manual beside it."""
    return re.sub(rf"`docs/({_NAME})\.md`", r"[\g<0>](manual-\1.html)", markdown)
