"""`predict_memory`: what a training step would need on a GPU, from running its real code on meta tensors.

`_torch/pretend` makes PyTorch behave as on CUDA. `card` books each tensor with the model of the allocator,
`labels` says whose it is, and `run` runs the steps.
"""

from .gpus import Gpu
from .prediction import Prediction, predict_memory
from .search import largest_batch

__all__ = ["Gpu", "Prediction", "largest_batch", "predict_memory"]
