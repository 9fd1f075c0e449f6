"""`autograd-clinic link`: point the Colab badges and the set-up cells at a GitHub repository."""

import re
from pathlib import Path

import nbformat

from autograd_clinic.cli.errors import CommandError

from .copies import _write
from .editions import read_notebook, title
from .install_cell import Link, refresh_notebook, refresh_source

_OPEN, _CLOSE = "<!-- colab -->", "<!-- /colab -->"


def run(repository: str, ref: str) -> None:
    link = Link(repository, ref)
    root = _checkout()
    try:
        texts = _linked_texts(root, link)  # everything is read before anything is written
        for path, text in texts.items():
            newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
            _write(path, text.replace("\n", newline).encode())
    except (OSError, UnicodeError) as error:
        raise CommandError(f"Cannot rewrite the course in {root}: {error}. Fix that and retry.") from error
    print(f"Linked {len(texts)} files in {root} to {repository} at {ref}.")
    if root / "README.md" not in texts:
        print(f"README.md has no badges: add the lines {_OPEN} and {_CLOSE} to it, and link again.")
    print("The badges work once you have committed these files and pushed them there.")


def _checkout() -> Path:
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / "lessons").is_dir() and (folder / "helpers" / "course").is_dir():
            return folder
    raise CommandError(
        f"`link` rewrites the course's own files, and {here} is not in a checkout of them. "
        "Clone your repository and run it there. "
        "For Colab notebooks that need no repository, run `autograd-clinic export colab FOLDER`."
    )


def _linked_texts(root: Path, link: Link) -> dict[Path, str]:
    texts, rows = {}, []
    for path in sorted(root.glob("lessons/[0-9]*.py")):
        texts[path] = refresh_source(path.read_text(encoding="utf-8"), path.stem, link)
    for path in sorted(root.glob("notebooks/[0-9]*.ipynb")):
        notebook = refresh_notebook(read_notebook(path), path.stem, link)
        texts[path] = nbformat.writes(notebook) + "\n"
        rows.append(f"- {link.badge(path.stem)} {title(notebook)}")

    readme = root / "README.md"
    text = readme.read_text(encoding="utf-8") if readme.is_file() else ""
    if found := re.search(f"{_OPEN}(.*?){_CLOSE}", text, re.DOTALL):
        install = f'pip install "autograd-clinic[lab,transformers] @ {link.install_source}"'
        block = "\n".join(
            ["", "", *rows, "", "To install without a checkout:", "", "```", install, "```", "", ""]
        )
        texts[readme] = text[: found.start(1)] + block + text[found.end(1) :]
    return texts
