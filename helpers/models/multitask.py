"""A network with one head for each task, and the toy problem of the GradNorm paper."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss


class MultiTaskNet(nn.Module):
    """A `trunk` of `depth` layers, the last `shared` layer, and one linear head for each task."""

    def __init__(
        self, tasks: int = 3, *, depth: int = 12, width: int = 64, inputs: int | None = None, outputs: int = 1
    ) -> None:
        super().__init__()
        sizes = [inputs or width] + [width] * depth
        layers = [nn.Linear(size, width) for size in sizes]
        for layer in layers:  # PyTorch's default would let the signal fade away in so many layers
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self.trunk = nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers[:-1]))
        self.shared = layers[-1]
        self.heads = nn.ModuleList(nn.Linear(width, outputs) for _ in range(tasks))

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.shared(self.trunk(x)).relu()
        return [head(features) for head in self.heads]

    def losses(self, x: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
        """Each task's mean squared error."""
        return self.head_losses(self.shared(self.trunk(x)), targets)

    def head_losses(self, shared_output: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
        """The same, starting from the shared layer's output."""
        features = shared_output.relu()
        return [mse_loss(head(features), target) for head, target in zip(self.heads, targets, strict=True)]


class ToyTasks:
    """Task `i` is to predict `sigmas[i] * tanh((B + eps[i]) x)`: related functions, on different scales."""

    def __init__(
        self,
        sigmas: Sequence[float],
        *,
        inputs: int = 250,
        outputs: int = 100,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.sigmas, self.inputs, self.device = sigmas, inputs, device
        chance = torch.Generator().manual_seed(seed)
        common = 10 * torch.randn(inputs, outputs, generator=chance)
        self._maps = [(common + 3.5 * torch.randn(common.shape, generator=chance)).to(device) for _ in sigmas]

    def batch(self, size: int, seed: int) -> tuple[Tensor, list[Tensor]]:
        """Standard normal inputs, and each task's targets. The same seed gives the same batch."""
        chance = torch.Generator().manual_seed(2**20 + seed)  # not the numbers that made the tasks
        x = torch.randn(size, self.inputs, generator=chance).to(self.device)
        return x, [sigma * (x @ matrix).tanh() for sigma, matrix in zip(self.sigmas, self._maps, strict=True)]
