"""The library's one way to the course, whose name, `helpers`, a user's project may have taken."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).resolve().parents[2] / "helpers"
DEFAULT_FOLDER = "my-notebooks"  # for a learner's copies
_SECOND_NAME = "autograd_clinic._course"


def load(module: str) -> ModuleType:
    """A module of the course, such as "kit". It is `helpers.kit` unless that name is someone else's."""
    taken = _SECOND_NAME in sys.modules or other_helpers() is not None
    return import_module(f"{_SECOND_NAME if taken else 'helpers'}.{module}")


def other_helpers() -> str | None:
    """Where `import helpers` leads, if not to the course. None of that code is run."""
    if "helpers" in sys.modules:
        spec = getattr(sys.modules["helpers"], "__spec__", None)
    elif _is_course(spec := find_spec("helpers")):
        spec = hidden_helpers() or spec
    if spec is None:
        return "something else"
    if _is_course(spec):
        return None
    return next(iter(spec.submodule_search_locations or []), spec.origin)


def hidden_helpers() -> ModuleSpec | None:
    """The user's own `helpers` that Python would import if the course were not installed.

    Any package hides a folder that has no `__init__.py`, and whatever comes later on `sys.path`.
    """
    places = [
        place
        for place in sys.path
        if not os.path.isdir(os.path.join(place, "autograd_clinic", "course"))  # a copy of this project
        and os.path.basename(place) not in ("site-packages", "dist-packages")  # a library's stray module
    ]
    spec = PathFinder.find_spec("helpers", places)
    if spec is not None and (spec.origin or any(map(_holds_code, spec.submodule_search_locations or []))):
        return spec
    later_finders = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]  # as for `pip install -e`
    specs = (finder.find_spec("helpers", None) for finder in later_finders if hasattr(finder, "find_spec"))
    return next((spec for spec in specs if spec is not None and not _is_course(spec)), None)


def _is_course(spec: ModuleSpec | None) -> bool:
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve().parent == FOLDER


def _holds_code(folder: str) -> bool:
    return any(name.endswith((".py", ".so", ".pyd")) for _, _, names in os.walk(folder) for name in names)
