"""`compare`: do two ways of computing a gradient agree, and if not, why?

`recorder` and `samples` note what each of the `runs` does, also under `experiments`. `verdict` tells equal
from scaled, missing and different gradients, and the rules in the `*_causes` modules explain each kind.
"""

from .verdict import compare

__all__ = ["compare"]
