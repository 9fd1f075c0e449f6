"""The only place that touches private PyTorch interfaces. Each file checks its own at first use."""

import torch


class UnsupportedTorch(RuntimeError):
    """A private PyTorch interface does not behave as it does in the tested releases."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"This instrument cannot work on torch {torch.__version__}: {what}. "
            "Install the torch release named in the project's constraints.txt."
        )
