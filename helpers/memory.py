"""The name under which models that earlier releases pickled look for their applied plan."""

import sys

from autograd_clinic.memory import fit

__path__: list[str] = []
sys.modules |= {f"{__name__}.fit": fit, f"{__name__}.fit.wrapping": fit.wrapping}
