"""The device that the lessons run on."""

import torch


def lesson_device() -> torch.device:
    """CUDA if there is one, and otherwise the CPU: the memory probe cannot read Apple's GPU allocator."""
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
