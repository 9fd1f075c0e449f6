"""Two small trackers. Each is called once for every frame of a clip, and remembers the frame before."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Clip = tuple[Tensor, Tensor]

_SENSORS = 8


class Tracker(nn.Module):
    """Guesses where a point is, from one frame of noisy sensors and its own previous guess.

    A clip's first frame has no previous guess, and so does not use `recall`.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Linear(_SENSORS, width)
        self.recall = nn.Linear(2, width)
        self.block = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Tanh()
        )
        self.head = nn.Linear(width, 2)

    def forward(self, frame: Tensor, previous: Tensor | None) -> Tensor:
        x = self.stem(frame)
        if previous is not None:
            x = x + self.recall(previous)
        return self.head(self.block(x))


def tracker_clip(
    rank: int, step: int = 0, *, frames: int = 2, size: int = 16, device: torch.device | str = "cpu"
) -> Clip:
    """One rank's batch for one step: sensor readings (frames, size, 8) and positions (frames, size, 2)."""
    chance = torch.Generator().manual_seed(1_000_003 * rank + step)
    start, drift = torch.randn(2, size, 2, generator=chance)
    positions = start + 0.1 * drift * torch.arange(frames).view(-1, 1, 1)
    angles = torch.arange(_SENSORS) * torch.pi / _SENSORS
    readings = positions @ torch.stack([angles.cos(), angles.sin()])
    readings += 0.5 * torch.randn(readings.shape, generator=chance)
    return readings.to(device), positions.to(device)


@dataclass
class Tracks:
    """The objects being followed. `embed` has the shape (1, number of tracks, 10)."""

    embed: Tensor


class TrackFinder(nn.Module):
    """Looks at an image, and returns the given tracks, updated, followed by five new ones."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, 10, 3, padding=1)
        self.newcomers = nn.Parameter(torch.randn(1, 5, 10))
        self.attention = nn.MultiheadAttention(10, 1, batch_first=True)

    def forward(self, image: Tensor, tracks: Tracks) -> Tensor:
        pixels = self.features(image).flatten(2).mT
        return self.attention(torch.cat([tracks.embed, self.newcomers], 1), pixels, pixels)[0]
