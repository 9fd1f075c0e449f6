"""`watch`: follows an unchanged training loop, and explains what goes wrong from one step to the next.

`observer` listens to the loop. `census` tags the tensors and graph nodes made at each of the `sites`, `piles`
follows how many stay alive, and `holders` finds their variables. `growth`, `gradients` and `stale` give
the findings.
"""

from .observer import watch

__all__ = ["watch"]
