"""Gets a kernel ready for a lesson."""

import torch
from torch.utils.checkpoint import checkpoint

from .._device import lesson_device
from .._text import device_text


def prepare() -> torch.device:
    """Seed PyTorch, pay its first-use costs so that they spoil no measurement, and return the device."""
    device = lesson_device()
    torch.set_grad_enabled(True)
    if device.type == "cuda":
        # Two correct runs should agree to rounding, so cuDNN may neither vary its method nor drop bits.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
    # The first checkpoint imports PyTorch's compiler, and the first product allocates cuBLAS's workspace.
    layer = torch.nn.Linear(8, 8, device=device)
    checkpoint(layer, torch.ones(8, 8, device=device), use_reentrant=False).sum().backward()
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__} on {device_text(device)}")
    return device
