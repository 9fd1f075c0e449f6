"""Turns every `torch.utils.checkpoint` into a plain call, or reports its forward pass and its replays.

The two hooks lie below the public functions, so it does not matter how those were imported or wrapped.
They are process-wide, and must stay on from a forward pass to the end of its backward.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.utils.checkpoint as source

from . import UnsupportedTorch

_GENERATORS = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
_ONE_AT_A_TIME = threading.RLock()


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reentrant: bool
    preserves_rng: bool


class Listener(Protocol):
    """Follows one call of a checkpoint."""

    def forward(self) -> AbstractContextManager[object]: ...

    def replay(self) -> AbstractContextManager[object]: ...

    def returned(self, output: object) -> None:
        """Only reentrant checkpoints say what they return."""


# Gives a listener for each call, or None to make it a plain call.
Handler = Callable[[Call], Listener | None]


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while. One that was only inherited is inherited again afterwards."""
    missing = object()
    before = vars(owner).get(name, missing)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if before is not missing:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


def _reentrant(handler: Handler) -> Callable[..., Any]:
    apply = source.CheckpointFunction.apply

    def hooked(function: Callable[..., Any], preserves_rng: bool, *args: Any) -> Any:
        listener = handler(Call(function, args, {}, True, preserves_rng))
        if listener is None:
            return function(*args)
        passes = iter([listener.forward])

        def segment(*inputs: Any) -> Any:
            with next(passes, listener.replay)():
                return function(*inputs)

        output = apply(segment, preserves_rng, *args)
        listener.returned(output)
        return output

    return hooked


def _non_reentrant(original: Callable[..., Any], handler: Handler, undo: ExitStack) -> Callable[..., Any]:
    """PyTorch's generator pauses once, and the segment's forward pass runs in that pause."""
    signature = inspect.signature(original)

    def run(*given: Any, **named: Any) -> Generator[None, None, None]:
        bound = signature.bind(*given, **named)
        bound.apply_defaults()
        values = bound.arguments
        function = values["fn"]
        listener = handler(
            Call(function, values["args"], values["kwargs"], False, values["preserve_rng_state"])
        )
        if listener is None:
            # The user's own forward context may change the arithmetic. PyTorch's selective one only caches.
            context = values["context_fn"]()[0]
            caches = type(context).__module__ == source.__name__ or not torch.is_grad_enabled()
            with nullcontext() if caches else context:
                yield
            return

        def segment(*args: Any, **kwargs: Any) -> Any:
            with listener.replay():
                return function(*args, **kwargs)

        values["fn"] = segment
        with contextmanager(original)(*bound.args, **bound.kwargs), listener.forward():
            del bound, values, given, named
            yield

    def hooked(*given: Any, **named: Any) -> Generator[None, None, None]:
        generator = run(*given, **named)
        undo.callback(generator.close)  # some callers abandon it after an exception
        return generator

    return hooked


@contextmanager
def _hooks(handler: Handler) -> Iterator[None]:
    name = next(name for name in _GENERATORS if hasattr(source, name))
    original = getattr(source, name)
    with _ONE_AT_A_TIME, ExitStack() as undo:
        undo.enter_context(replaced(source.CheckpointFunction, "apply", staticmethod(_reentrant(handler))))
        hooked = _non_reentrant(original, handler, undo)
        composable = sys.modules.get("torch.distributed._composable.checkpoint_activation")
        for module in source, composable:
            if getattr(module, name, None) is original:
                undo.enter_context(replaced(module, name, hooked))
        yield


@cache
def _self_test() -> None:
    runs = []

    def segment(x: torch.Tensor) -> torch.Tensor:
        runs.append(x)
        return x.sin().sin()

    try:
        with _hooks(lambda call: None), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for reentrant in True, False:
                x = torch.ones(1, device="cpu", requires_grad=True)
                source.checkpoint(segment, x, use_reentrant=reentrant).backward()
    except Exception as error:
        raise UnsupportedTorch(f"its checkpoints cannot be intercepted ({error!r})") from error
    if len(runs) != 2:
        raise UnsupportedTorch("its checkpoints cannot be turned into plain calls")


@contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Pass every checkpoint call to `handler`. Those in compiled code are not seen."""
    _self_test()
    with _hooks(handler):
        yield


def checkpoints_off() -> AbstractContextManager[None]:
    return intercepted(lambda call: None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Tensor work in here is seen by no mode, so it cannot upset a selective checkpoint's count."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: torch.Tensor) -> int:
    """A count that in-place operations raise."""
    return 0 if tensor.is_inference() else tensor._version
