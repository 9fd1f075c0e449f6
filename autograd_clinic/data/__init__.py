"""CIFAR-10: finding, downloading, reading and batching.

data = load_cifar10()
for images, labels in data.train.batches(64, seed=0, steps=300):
    ...
"""

from .dataset import Cifar10, Split
from .errors import DataError
from .load import load_cifar10

__all__ = ["Cifar10", "DataError", "Split", "load_cifar10"]
