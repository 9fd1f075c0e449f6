"""Recognising a copy of CIFAR-10 by the names of its files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import DataError, damaged

# In each layout, the last file is the test set.
PYTHON = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
BINARY = tuple(f"{name}.bin" for name in PYTHON)
PARQUET = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
ARCHIVES = [
    (f"cifar-10-{kind}.{end}",)
    for kind in ("binary", "python", "batches-py")  # the last is Keras's name for it
    for end in ("tar.gz", "tar")  # some browsers take the .gz off a download
]
_MAX_DEPTH = 4  # enough for datasets--uoft-cs--cifar10/snapshots/REVISION/plain_text
_LAYOUT_FOLDERS = ("cifar-10-batches-bin", "cifar-10-batches-py", "plain_text")

_CIFAR_FOLDER = re.compile(r"cifar[-_ ]?10(?!0)|^plain_text$|^snapshots$", re.IGNORECASE)


def find_copy(root: Path) -> list[Path] | None:
    """The files of the first complete copy at `root`, or None. Only part of a copy is an error."""
    try:
        if root.is_file():
            return [root]
        if not root.is_dir():
            return None
        folders = list(_folders(root))
    except OSError as error:
        raise DataError(
            f"Cannot look for CIFAR-10 in {root}: {error.strerror}. Check its permissions, or name "
            "another folder with root= or CLINIC_DATA."
        ) from error
    incomplete = None
    for layout in (BINARY, PYTHON, PARQUET, *ARCHIVES):  # quickest to read first
        for folder in folders:
            present = [folder / name for name in layout if os.path.lexists(folder / name)]
            if not present or (layout is PARQUET and another_data_set(present[0], root)):
                continue
            if len(present) == len(layout):
                return present
            missing = [name for name in layout if folder / name not in present]
            incomplete = incomplete or damaged(folder, f"the set lacks {', '.join(missing)}")
    if incomplete:
        raise incomplete
    return None


def _folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    """`folder` and its children. The search goes deeper only along names that suggest CIFAR-10."""
    yield folder
    promising = depth == 0 or _CIFAR_FOLDER.search(folder.name) or folder.parent.name == "snapshots"
    if promising and depth < _MAX_DEPTH:
        for child in sorted(folder.iterdir()):
            if not child.name.startswith(".") and os.path.isdir(child) and os.access(child, os.R_OK):
                yield from _folders(child, depth + 1)
    elif depth == 1:  # it may be another data set with a million files, so ask without listing it
        yield from (folder / name for name in _LAYOUT_FOLDERS if os.path.isdir(folder / name))


def another_data_set(file: Path, root: Path) -> bool:
    """Many data sets share the parquet names, so in a folder such as `root/mnist` the columns decide."""
    first, *rest = file.relative_to(root).parts
    if not rest or _CIFAR_FOLDER.search(first):
        return False
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            return not {"img", "label"} <= set(pyarrow.parquet.read_schema(stream).names)
    except (OSError, pyarrow.ArrowException):
        return False  # it may be ours, and reading it will report the damage
