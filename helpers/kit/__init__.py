"""What the notebooks import, besides the instruments in `helpers` itself. These names are public."""

# ruff: noqa: F403
from . import accumulation, basics, ddp, gradnorm
from .accumulation import *
from .basics import *
from .ddp import *
from .gradnorm import *

__all__ = [name for lesson in (basics, ddp, gradnorm, accumulation) for name in lesson.__all__]
