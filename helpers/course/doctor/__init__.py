"""`autograd-clinic doctor`: try each thing that the lessons need, and say how to fix what fails."""

from .supervise import run

__all__ = ["run"]
