"""A loop that changes one `Tracks` object from frame to frame, and a guard for running such loops."""

from collections.abc import Callable

from torch import Tensor

from autograd_clinic._interrupts import Context
from autograd_clinic.observe import Backward, Listener, Stop, listening

from ..models.tracker import TrackFinder, Tracks

Look = Callable[[TrackFinder, Tensor, Tracks], Tensor]


class RunawayBackward(Stop):
    """Backward kept starting itself."""


class _NestingLimit(Listener):
    def __init__(self, depth: int) -> None:
        self.depth, self.running = depth, 0

    def before_backward(self, backward: Backward) -> None:
        if self.running >= self.depth:
            raise RunawayBackward(
                f"Stopped a backward pass that was nested {self.depth} deep and might never end. This "
                "happens when a reentrant checkpoint's replay reads that checkpoint's own output."
            )
        self.running += 1

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        self.running -= 1


def limit_nested_backward(depth: int = 20) -> Context[None]:
    """Raise `RunawayBackward` when more than `depth` backward passes are running inside one another.

    A reentrant checkpoint whose replay reads the checkpoint's own output starts its own backward again, until
    memory runs out.
    """
    return listening(_NestingLimit(depth))


def follow(look: Look, model: TrackFinder, images: Tensor, *, constant: bool) -> Tensor:
    """The loss over a clip. The tracks grow by five a frame or, if `constant`, stay five."""
    tracks = Tracks(images.new_zeros(1, 5 if constant else 0, 10))
    loss = images.new_zeros(())
    for image in images:
        found = look(model, image, tracks)
        loss = loss + found.abs().mean()
        tracks.embed = found[:, -5:] if constant else found
    return loss
