"""Finds the line of the user's program that is running, and names it."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_NOT_THE_USERS = tuple(
    str(folder) + os.sep for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_INSTALLED = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Line(NamedTuple):
    """A place in source code. Printed, it is short, and a notebook cell is named by its number."""

    file: str
    number: int

    def __str__(self) -> str:
        cell = _cell_number(self.file)
        return f"{Path(self.file).name if cell is None else f'cell [{cell}]'}, line {self.number}"


def _cell_number(file: str) -> int | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        number = re.search(r"\d+", (shell.compile.format_code_name(file) or ("", ""))[1])
        return int(number[0]) if number else None
    # IPython 7, as on Colab, keeps no such record. The cell is the latest one with this text.
    text, cells = "".join(linecache.getlines(file)).strip(), shell.history_manager.input_hist_parsed
    return next((n for n in reversed(range(len(cells))) if text and cells[n].strip() == text), None)


@cache
def _is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and not file.endswith(os.sep + "contextlib.py")


def running_line() -> Line | None:
    """The innermost running line that belongs to neither PyTorch nor an instrument."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@cache
def is_own(file: str) -> bool:
    """Whether a file is the user's own: no part of Python, an installed library or an instrument."""
    installed = file.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(Path(file).parts)
    return _is_users(file) and not installed


def own_line() -> Line | None:
    """The innermost running line that the user can edit."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_own(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return running_line()


def raising_line(error: BaseException) -> Line | None:
    """The innermost line of an exception's traceback that the user can edit."""
    lines = [
        Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    return next((line for line in reversed(lines) if is_own(line.file)), None)
