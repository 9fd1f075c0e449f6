"""A loop that changes one `Tracks` object from frame to frame, and a guard for running such loops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..models.tracker import TrackFinder, Tracks

Look = Callable[[TrackFinder, Tensor, Tracks], Tensor]


class RunawayBackward(RuntimeError):
    """Backward kept starting itself."""


@contextmanager
def limit_nested_backward(depth: int = 20) -> Iterator[None]:
    """Raise `RunawayBackward` when more than `depth` backward passes are running inside one another.

    A reentrant checkpoint whose replay reads the checkpoint's own output starts its own backward again, until
    memory runs out. Every reentrant checkpoint goes through one of the two functions that are counted here.
    """
    running = 0

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal running
            if running >= depth:
                raise RunawayBackward(
                    f"Stopped a backward pass that was nested {depth} deep and might never end. This happens "
                    "when a reentrant checkpoint's replay reads that checkpoint's own output."
                )
            running += 1
            try:
                return function(*args, **kwargs)
            finally:
                running -= 1

        return call

    backward, grad = torch.autograd.backward, torch.autograd.grad
    torch.autograd.backward, torch.autograd.grad = counted(backward), counted(grad)
    try:
        yield
    finally:
        torch.autograd.backward, torch.autograd.grad = backward, grad


def follow(look: Look, model: TrackFinder, images: Tensor, *, constant: bool) -> Tensor:
    """The loss over a clip. The tracks grow by five a frame or, if `constant`, stay five."""
    tracks = Tracks(images.new_zeros(1, 5 if constant else 0, 10))
    loss = images.new_zeros(())
    for image in images:
        found = look(model, image, tracks)
        loss = loss + found.abs().mean()
        tracks.embed = found[:, -5:] if constant else found
    return loss
