"""`watch`: follows an unchanged training loop, and explains what goes wrong from one step to the next.

`steps` listens to the loop. `live_tensors` tags the tensors and graph nodes made at each of the `sites`,
`retention` counts how many steps' worth stay alive, and `holders` finds their variables. `growth`,
`gradients` and `stale` give the findings, and `verdict` the report.
"""

from .verdict import watch

__all__ = ["watch"]
