"""`read_snapshot`: `file` opens PyTorch's CUDA snapshot safely, `history` orders its events, `frames` reads
their stacks, and `reading` makes the trace."""

from .reading import CudaSnapshot, read_snapshot

__all__ = ["CudaSnapshot", "read_snapshot"]
