"""`fit_memory`: chooses which blocks to checkpoint so that a training step fits a budget."""

from .fitting import fit_memory

__all__ = ["fit_memory"]
