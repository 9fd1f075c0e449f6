"""The names under which a `GradNorm` that an earlier release pickled looks for its classes."""

import sys

from autograd_clinic.training import gradnorm
from autograd_clinic.training.gradnorm import balancer, state

__path__: list[str] = []
for module in gradnorm, balancer, state:
    sys.modules[module.__name__.replace("autograd_clinic", "helpers")] = module
