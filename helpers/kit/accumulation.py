"""Names from lesson 04."""

from ..models.lenet import LeNet

__all__ = ["LeNet"]
