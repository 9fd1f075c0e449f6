"""Everything that an instrument might leave behind, as values that can be compared."""

import os
import random
import signal
import sys
import warnings

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

OWNERS = [
    torch.autograd,
    torch.overrides,
    torch.utils.checkpoint,
    torch.utils.checkpoint.CheckpointFunction,
    torch.autograd.graph.saved_tensors_hooks,
    torch.amp.GradScaler,
    torch.autocast,
    torch.cuda,
    optimizers,
    torch.optim.Optimizer,
    nn.Module,
    nn.parallel.DistributedDataParallel,
    nn.functional,
]


def handler_of(number):
    """A storm of one signal can leave another's guard in place, retired. The next call removes it."""
    handler = signal.getsignal(number)
    return handler.handler if getattr(handler, "is_retired", False) else handler


def pytorch_state(*more_owners):
    modules = nn.modules.module
    hooks = [modules._global_forward_pre_hooks, modules._global_forward_hooks]
    hooks += [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
    return {
        **{owner.__name__: {**vars(owner), "__warningregistry__": None} for owner in (*OWNERS, *more_owners)},
        "handles": RemovableHandle.__init__,
        "hooks": [list(table) for table in hooks],
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "dispatch keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
        ),
        "modes work": torch._C._is_torch_function_enabled(),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "observer": (
            torch._C._is_key_in_tls("autograd_clinic") and torch._C._get_obj_in_tls("autograd_clinic")[0]
        )
        or None,
        "grad mode": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "autocast's functions": (
            torch.is_autocast_enabled,
            torch.get_autocast_dtype,
            torch.clear_autocast_cache,
        ),
        "kernels": [torch._C._dispatch_dump(f"aten::{name}") for name in ("dropout", "linear")],
        "profiler": (torch.autograd._profiler_enabled(), torch.autograd.profiler._is_profiler_enabled),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "handlers": [handler_of(number) for number in signal.valid_signals()],
        "tracing": sys.gettrace(),
        "warnings": list(warnings.filters),
        "log level": os.environ.get("KINETO_LOG_LEVEL"),
    }


def training_state(model, optimizer=None):
    def values(tensor):
        return None if tensor is None else (id(tensor), repr(tensor.tolist()), tensor.requires_grad)

    state = {} if optimizer is None else optimizer.state
    return {
        "tensors": [values(tensor) for tensor in (*model.parameters(), *model.buffers())],
        "gradients": [values(parameter.grad) for parameter in model.parameters()],
        "modules": [(list(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()],
        "optimizer": [{name: values(value) for name, value in entry.items()} for entry in state.values()],
        "rates": optimizer and [group["lr"] for group in optimizer.param_groups],
        "random": (
            torch.get_rng_state().numpy().tobytes(),
            random.getstate(),
            np.random.get_state()[1].tobytes(),
        ),
        "numpy's place": np.random.get_state()[2],
    }


def differences(now, before):
    return [name for name in before if now[name] != before[name]]
