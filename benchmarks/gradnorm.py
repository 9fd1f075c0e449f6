"""What GradNorm costs beside a plain weighted step: `python -m benchmarks.gradnorm`.

The model has 12 layers of width 256 and a batch of 1024. gradnorm-pytorch joins in if it is installed.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from helpers import GradNorm, track_memory
from helpers.models.multitask import MultiTaskNet

from .timing import machine, median_seconds


def steps(model: MultiTaskNet) -> dict[str, Callable[[], None]]:
    tasks = len(model.heads)
    x, targets, weights = torch.randn(1024, 256), torch.randn(tasks, 1024, 1).unbind(), torch.ones(tasks)

    def step_with(backward: Callable[[list[Tensor]], object]) -> Callable[[], None]:
        def step() -> None:
            backward(model.losses(x, targets))
            model.zero_grad()

        return step

    found = {
        "plain": step_with(lambda losses: (weights * torch.stack(losses)).sum().backward()),
        "GradNorm": step_with(GradNorm(model.shared.weight, tasks).backward),
    }
    if find_spec("gradnorm_pytorch"):
        from gradnorm_pytorch import GradNormLossWeighter

        other = GradNormLossWeighter(
            num_losses=tasks, restoring_force_alpha=1.5, grad_norm_parameters=model.shared.weight
        )
        found["gradnorm-pytorch"] = step_with(other.backward)
    return found


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    print("Targets: 1.05 times the peak up to 32 tasks, and 1.4 times the time at 8.")
    for tasks in (2, 8, 32):
        model = MultiTaskNet(tasks, depth=11, width=256)
        candidates, peaks = steps(model), {}
        seconds = median_seconds(candidates)
        for name, step in candidates.items():
            with track_memory(model) as trace:
                step()
            peaks[name] = trace.peak
            print(
                f"{tasks:2} tasks, {name:16} peak {peaks[name] / 2**20:5.1f} MiB "
                f"({peaks[name] / peaks['plain']:.2f} times), {1000 * seconds[name]:4.0f} ms "
                f"({seconds[name] / seconds['plain']:.2f} times)"
            )


if __name__ == "__main__":
    main()
