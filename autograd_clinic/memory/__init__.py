"""Measures tensor memory from the allocator's own events."""

from .probe import track_memory

__all__ = ["track_memory"]
