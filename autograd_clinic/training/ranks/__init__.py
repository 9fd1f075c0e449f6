"""Runs a function on real `torch.distributed` processes, from a notebook cell or a script."""

from .errors import RankError, RankTimeout
from .launch import Ranks, run_ranks

__all__ = ["RankError", "RankTimeout", "Ranks", "run_ranks"]
