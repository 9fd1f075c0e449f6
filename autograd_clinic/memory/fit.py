"""The name under which models that earlier releases pickled look for their applied plan."""

import sys

from ..fit import wrapping

__path__: list[str] = []
sys.modules[f"{__name__}.wrapping"] = wrapping
