"""What GradNorm has learned, the paper's rule for changing it, and its stored form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

VERSION = 1
SMALLEST_WEIGHT = 1e-4  # a weight that turned negative would make its task be unlearned
_SUM_TOLERANCE = 1e-5  # stored weights may have been through float32
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # Adam's usual settings


@dataclass(frozen=True)
class State:
    """Each tensor has one float64 for each task, on the CPU."""

    weights: Tensor
    initial_losses: Tensor | None
    average: Tensor  # Adam's running mean of the weights' gradient
    average_square: Tensor
    updates: int = 0

    @classmethod
    def start(cls, tasks: int) -> "State":
        zeros = torch.zeros(tasks, dtype=torch.float64, device="cpu")
        return cls(zeros + 1, None, zeros, zeros)

    def updated(self, losses: Tensor, norms: Tensor, alpha: float, lr: float) -> "State":
        """One step of the paper's algorithm. `norms` holds the norm of each unweighted task gradient."""
        initial = losses if self.initial_losses is None else self.initial_losses
        weighted = self.weights * norms  # |w g| = w |g|, so no graph of the gradient is needed
        ratios = losses / initial
        targets = weighted.mean() * (ratios / ratios.mean()) ** alpha
        if not (ratios.isfinite().all() and targets.isfinite().all()):
            return replace(self, initial_losses=initial)
        gradient = (weighted - targets).sign() * norms  # of sum(|weighted - targets|), with constant targets

        updates = self.updates + 1
        average = _BETA1 * self.average + (1 - _BETA1) * gradient
        average_square = _BETA2 * self.average_square + (1 - _BETA2) * gradient**2
        size = (average_square / (1 - _BETA2**updates)).sqrt() + _EPSILON
        weights = (self.weights - lr * average / (1 - _BETA1**updates) / size).clamp(min=SMALLEST_WEIGHT)
        return State(weights * len(weights) / weights.sum(), initial, average, average_square, updates)

    def stored(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "weights": self.weights.tolist(),
            "initial_losses": None if self.initial_losses is None else self.initial_losses.tolist(),
            "average": self.average.tolist(),
            "average_square": self.average_square.tolist(),
            "updates": self.updates,
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any], tasks: int) -> "State":
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise ValueError("This is not a GradNorm state. Pass what `balancer.state_dict()` returned.")
        if saved["version"] != VERSION:
            raise ValueError(
                f"This GradNorm state has version {saved['version']!r}, and this release reads version "
                f"{VERSION}. Load it with the release that saved it, or a later one."
            )
        if isinstance(saved.get("weights"), list) and len(saved["weights"]) != tasks:
            raise ValueError(
                f"This GradNorm state is for {len(saved['weights'])} tasks, and the balancer has {tasks}. "
                "Make the balancer with the same `tasks`."
            )

        def damaged(key: str) -> ValueError:
            return ValueError(f"This GradNorm state's {key!r} is missing or damaged. Load another copy.")

        def numbers(key: str, least: float) -> Tensor:
            values = saved.get(key)
            if not isinstance(values, list) or len(values) != tasks:
                raise damaged(key)
            if not all(isinstance(v, int | float) and math.isfinite(v) and v >= least for v in values):
                raise damaged(key)
            return torch.tensor(values, dtype=torch.float64, device="cpu")

        positive = math.ulp(0)
        weights = numbers("weights", positive)
        if not math.isclose(weights.sum(), tasks, rel_tol=_SUM_TOLERANCE):
            raise damaged("weights")
        if not isinstance(saved.get("updates"), int) or saved["updates"] < 0:
            raise damaged("updates")
        initial = None if saved.get("initial_losses", []) is None else numbers("initial_losses", positive)
        averages = numbers("average", -math.inf), numbers("average_square", 0)
        return cls(weights, initial, *averages, saved["updates"])
