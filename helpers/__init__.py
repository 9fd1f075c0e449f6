"""The course: its kit, models, scenarios, panels and exercises, and the instruments of `autograd_clinic`.

Each instrument is loaded on first use, so importing the package costs nothing.
"""

import sys as _sys
from importlib import import_module as _import_module
from importlib.util import module_from_spec as _module_from_spec
from typing import TYPE_CHECKING

import autograd_clinic as _library
from autograd_clinic.course import hidden_helpers as _hidden_helpers

if TYPE_CHECKING:
    from autograd_clinic import *  # noqa: F403
else:
    __all__ = list(_library.__all__)


def __getattr__(name: str) -> object:
    if name == "data":
        return _import_module(".data", __name__)
    if name not in _library.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_library, name)


def __dir__() -> list[str]:
    return list(_library.__all__)


# Where the user has a `helpers` that this package would hide, `import helpers` gives theirs.
if (_theirs := _hidden_helpers()) is not None:
    _sys.modules[__name__] = _module_from_spec(_theirs)
    if _theirs.loader is not None:
        _theirs.loader.exec_module(_sys.modules[__name__])
