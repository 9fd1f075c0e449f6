"""The one observer of PyTorch, and the searches that its listeners share.

class Counter(Listener):
    passes = 0

    def before_backward(self, backward):
        self.passes += 1

with listening(counter := Counter()):
    train()
"""

from .events import Backward, Checkpoint, CheckpointsOff, Listener, Packed, SavedTensorHooksOff, Stop, Stretch
from .hooks import listening

__all__ = [
    "Backward",
    "Checkpoint",
    "CheckpointsOff",
    "Listener",
    "Packed",
    "SavedTensorHooksOff",
    "Stop",
    "Stretch",
    "listening",
]
