"""`compare`: do two ways of computing a gradient agree, and if not, why?"""

from .verdict import compare

__all__ = ["compare"]
