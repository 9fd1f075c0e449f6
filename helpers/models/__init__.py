"""The small models that the lessons use. None of them checkpoints: the notebooks do that in plain sight."""

from .encoder import Encoder, sentiment_batch
from .vision import PyramidNet, conv_chain

__all__ = ["Encoder", "PyramidNet", "conv_chain", "sentiment_batch"]
