"""One run of a function from the remembered state, and the experiments that can be laid over it."""

import inspect
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._torch import UnsupportedTorch
from ..._torch.checkpoints import replaced
from ...observe.source import Line
from ..audit.runs import Failure, _describe
from ..audit.segments import runaways_stopped
from ..state import State, Tensors, gradients_of
from .observer import Observer, Record

Function = Callable[[Any], object]
Experiment = Callable[[nn.Module], AbstractContextManager[object]]


@dataclass
class Run:
    gradients: Tensors
    record: Record
    failure: Failure | None
    frozen: list[str]
    definition: Line | None

    @property
    def line(self) -> Line | None:
        """The last backward call, or else the function's first line."""
        return self.record.backwards[-1].line if self.record.backwards else self.definition

    @property
    def has_gradient(self) -> bool:
        return any(gradient is not None for gradient in self.gradients.values())


def run(model: nn.Module, function: Function, state: State, *experiments: Experiment) -> Run:
    """An exception from the function becomes the run's `failure`."""
    state.rewind()
    observer, failure = Observer(model, state.include_leaves), None
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(runaways_stopped())
        for experiment in experiments:
            stack.enter_context(experiment(model))
        try:
            with observer.watching():
                function(model)
        except UnsupportedTorch:
            raise
        except Exception as error:
            failure = _describe(error, in_backward=False)
            traceback.clear_frames(error.__traceback__)
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    definition = code and Line(code.co_filename, code.co_firstlineno)
    return Run(gradients_of(model), observer.record, failure, frozen, definition)


@contextmanager
def other_seed(model: nn.Module) -> Iterator[None]:
    seed = random.getrandbits(31)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    yield


def nudged(size: float) -> Experiment:
    """Moves every weight by a rounding error, which shows how far rounding can move the gradients."""

    @contextmanager
    def experiment(model: nn.Module) -> Iterator[None]:
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.layout == torch.strided:
                noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
                parameter.data.addcmul_(parameter.data, noise, value=size)
        yield

    return experiment


@contextmanager
def dropout_off(model: nn.Module) -> Iterator[None]:
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **{**kwargs, "dropout_p": 0.0})

    def keep_all(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input

    with ExitStack() as undo:
        for name in (
            "dropout",
            "dropout1d",
            "dropout2d",
            "dropout3d",
            "alpha_dropout",
            "feature_alpha_dropout",
        ):
            undo.enter_context(replaced(functional, name, keep_all))
        undo.enter_context(replaced(functional, "scaled_dot_product_attention", attention))
        for module in model.modules():
            if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                undo.enter_context(replaced(module, "dropout", 0.0))
        yield


def batch_statistics_off(model: nn.Module) -> AbstractContextManager[None]:
    """Batch normalisation keeps its weight and bias, and takes no statistics."""
    batch_norm = functional.batch_norm

    @wraps(batch_norm)
    def fixed(*args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(batch_norm).bind(*args, **kwargs).arguments
        x, weight = given["input"], given.get("weight")
        ones = (x if weight is None else weight).new_ones(x.shape[1])
        return torch.batch_norm(x, weight, given.get("bias"), 0 * ones, ones, False, 0.0, 1e-5, False)

    return replaced(functional, "batch_norm", fixed)
