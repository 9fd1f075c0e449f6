"""The `autograd-clinic` command."""

from .commands import main

__all__ = ["main"]
