"""The entry point that scripts installed by earlier releases import."""

from ..cli import main

__all__ = ["main"]
