"""GradNorm (Chen, Badrinarayanan, Lee and Rabinovich, 2018), in the memory of an ordinary step."""

from .balancer import GradNorm

__all__ = ["GradNorm"]
