"""Private names of modules' and tensors' methods."""

from types import MethodType

from torch import nn


def calls_module(method: MethodType) -> bool:
    """Whether this is a module's `forward` or `__call__`, which PyTorch defines under a private name."""
    names = ("forward", "__call__", "_wrapped_call_impl")
    return isinstance(method.__self__, nn.Module) and method.__name__ in names


class NotAView:
    """A base for a stand-in for a tensor, which torchviz asks whether it is a view."""

    def _is_view(self) -> bool:
        return False
