"""Reading a model's gradients, and comparing them with a reference."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

Gradients = Mapping[str, Tensor | None]

# Rounding differs between two correct runs, most of all on a GPU. The bugs in the lessons are far larger.
TOLERANCE = 1e-4


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    """A copy of each parameter's gradient, or None where it has none."""
    return {name: None if p.grad is None else p.grad.detach().clone() for name, p in model.named_parameters()}


def gradient_error(found: Gradients, reference: Gradients) -> float:
    """The norm of the difference over the norm of the reference. A missing gradient counts as zero."""
    if found.keys() != reference.keys():
        raise ValueError("These gradients belong to different models: their parameters have other names.")

    def flat(value: Tensor | None) -> Tensor:
        return torch.zeros(1) if value is None else value.detach().cpu().double().flatten()

    difference = sum(float((flat(found[n]) - flat(reference[n])).square().sum()) for n in reference)
    squared_norm = sum(float(flat(value).square().sum()) for value in reference.values())
    if squared_norm == 0:
        return float("inf") if difference else 0.0
    return (difference / squared_norm) ** 0.5


def same_gradients(found: Gradients, reference: Gradients) -> bool:
    """Whether the same parameters have gradients, and these agree to within rounding."""
    return gradient_error(found, reference) < TOLERANCE and all(
        (found[name] is None) == (reference[name] is None) for name in reference
    )


def within(part: str, found: Gradients) -> dict[str, Tensor | None]:
    """The gradients of one submodule."""
    return {name: value for name, value in found.items() if name.startswith(part + ".")}


def has_gradient(module: nn.Module) -> str:
    """How many of a module's parameters have a gradient, as in "2 of 8"."""
    parameters = list(module.parameters())
    return f"{sum(p.grad is not None for p in parameters)} of {len(parameters)}"
