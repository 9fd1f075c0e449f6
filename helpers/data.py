"""CIFAR-10's loader and its types: the library's own objects."""

from autograd_clinic.data import Cifar10, DataError, Split, load_cifar10

__all__ = ["Cifar10", "DataError", "Split", "load_cifar10"]
