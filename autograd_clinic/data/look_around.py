"""The second, wider search: copies that are deeper down, renamed by a browser, in capitals or zipped."""

import os
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from .find import BINARY, PARQUET, PYTHON, another_data_set

# A data folder may hold a million files of another data set, so the search is bounded.
_MOST_DEPTH, _MOST_FOLDERS, _MOST_ENTRIES = 5, 500, 500
_COPY = r"( ?\(\d+\)| - copy| copy| \d+)?"  # what browsers and file managers add to a second one
_TAR = re.compile(rf"cifar-10-(binary|python|batches-py|batches-bin){_COPY}\.(tar|tar{_COPY}\.gz|tgz)")
_ALIKE = re.compile(r"cifar|^data_batch_\d", re.IGNORECASE)


def look_around(root: Path) -> list[Path] | None:
    """The files of a complete copy. A part of one is passed over here, since it may be anything."""
    for files in _listings(root):
        for layout in BINARY, PYTHON, PARQUET:
            found = [files[name] for name in layout if name in files]
            if len(found) == len(layout) and not (layout is PARQUET and another_data_set(found[0], root)):
                return found
        for name, file in sorted(files.items()):
            if _TAR.fullmatch(name) or (name.endswith(".zip") and _holds_batches(file)):
                return [file]
    return None


def near_miss(root: Path) -> str:
    """A sentence on a file that the user may have taken for CIFAR-10, or nothing."""
    for files in _listings(root):
        if name := next((file.name for _, file in sorted(files.items()) if _ALIKE.search(file.name)), None):
            return (
                f"{name!r} is there, but is no complete copy in a form that can be read. If it is an "
                "archive of CIFAR-10, unpack it. "
            )
    return ""


def _holds_batches(file: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(file) as archive:
        names = {PurePosixPath(name).name.lower() for name in archive.namelist()}
        return names >= set(PYTHON) or names >= set(BINARY)
    return False


def _listings(root: Path) -> Iterator[dict[str, Path]]:
    """Each folder's files by their names in lower case, nearest folders first."""
    waiting = deque([(root, 0)])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        (folder, depth), files = waiting.popleft(), {}
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(islice(entries, _MOST_ENTRIES), key=lambda entry: entry.name):
                if entry.name.startswith("."):
                    continue
                if os.path.isfile(entry):
                    files[entry.name.lower()] = Path(entry)
                elif depth < _MOST_DEPTH:
                    waiting.append((Path(entry), depth + 1))
        yield files
