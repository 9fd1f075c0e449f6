"""Data-parallel ranks: a wrapper that is bypassed, weights that drift apart, and DDP's own errors."""

import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..._text import list_text
from ..._torch.ddp import bucketed_parameters
from ..._torch.thread_state import in_backward
from ...observe import Backward
from ...observe.source import Line, own_line, raising_line
from ..peers import Peers
from ..report import Finding, Report
from ..rules import DDP
from .check import HABIT, Check
from .definitions import definition_of
from .gradient_edits import GradientEdits
from .program import Program, instances_of
from .schedules import Schedules
from .weight_changes import checksum

_WAIT_SECONDS = 20  # for the other ranks to reach their verdict too. They are at most one update behind.
_watches = itertools.count()


class Replicas(Check):
    looks_for = "ranks whose weights drift apart"

    def __init__(self, program: Program, edits: GradientEdits, schedules: Schedules) -> None:
        super().__init__(program)
        self.edits, self.schedules = edits, schedules
        self.peers: Peers | None = None
        self._failed_in_backward = False
        self.error: BaseException | None = None  # that ended the loop
        self.wrappers: list[DistributedDataParallel] | None = None
        self._whole: list[nn.Parameter] = []  # trainable, and not sharded
        self._start = 0  # their checksum before the first update
        self._topic = f"weights/{next(_watches)}"
        self._called: set[nn.Module] = set()  # in this window
        self._direct: dict[nn.Module, Line | None] = {}
        self._bypassed: Counter[Line | None] = Counter()
        self._updates: list[tuple[list[int], list[float]]] = []  # each wrapper's checksum, and the rates

    def before_module(self, module: nn.Module, args: Any) -> None:
        if len(self.program.models.running) == 1 and torch.is_grad_enabled() and not in_backward():
            self._called.add(module)
            self._direct[module] = own_line()

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        self._failed_in_backward = error is not None
        if not self._updates and (peers := Peers.of_process_group()):
            self.peers = peers
            self._whole = [
                p for p in self.program.parameters() if p.requires_grad and type(p) is nn.Parameter
            ]
            self._start = sum(map(checksum, self._whole))

    def end_window(self, optimizer: Optimizer | None) -> None:
        if optimizer is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        if self.wrappers is None:
            own = set(self.program.parameters())
            wrappers = [one for one in instances_of(DistributedDataParallel) if own & set(one.parameters())]
            order = {parameter: place for place, parameter in enumerate(self.program.parameters())}
            self.wrappers = sorted(
                wrappers, key=lambda one: min(order.get(p, len(order)) for p in one.parameters())
            )
        for wrapper in self.wrappers:
            inside = [module for module in self._called if module in wrapper.module.modules()]
            through = any(wrapper in module.modules() for module in self._called)
            stepped = {p for group in optimizer.param_groups for p in group["params"]} & set(
                wrapper.parameters()
            )
            if inside and stepped and not through:
                self._bypassed[self._direct[inside[0]]] += 1
        sums = [sum(map(checksum, bucketed_parameters(wrapper))) for wrapper in self.wrappers]
        sums = sums or [sum(map(checksum, self._whole))]
        self._updates.append((sums, [float(group.get("lr") or 0) for group in optimizer.param_groups]))
        self._called = set()

    @property
    def has_replicas(self) -> bool:
        return bool(self.wrappers or (self._whole and self._updates))

    def judge(self, report: Report) -> None:
        if finding := self._unfinished_reduction():
            report.findings.append(finding)
        drift = self._drift(report) if self.has_replicas and self.peers and not self.error else None
        line, count = next(iter(self._bypassed.most_common(1)), (None, 0))
        if count >= HABIT and (drift or not self.peers):  # equal weights show that they are averaged by hand
            message = "This line calls the module inside the DDP wrapper, so gradients are never averaged."
            drift = Finding._at(line, "ranks-differ", message, "Call the wrapper itself.", [], DDP)
        report.findings += filter(None, [drift])

    def _drift(self, report: Report) -> Finding | None:
        assert self.peers is not None
        own = {
            "start": self._start,
            "updates": self._updates,
            "scheduler": next(iter(self.schedules.scheduler_lines.values()), None),
        }
        ranks = self.peers.exchange(self._topic, own, _WAIT_SECONDS)
        if absent := [str(rank) for rank in range(self.peers.size) if rank not in ranks]:
            report.unchecked.append(
                f"Whether the ranks hold the same weights: rank {list_text(absent)} did not say."
            )
        if not self.wrappers and len({rank["start"] for rank in ranks.values()}) > 1:
            report.unchecked.append(
                "Whether the ranks should hold the same weights. They start from different ones, and no DDP "
                "wrapper or FSDP manages them. If this is data-parallel training, wrap the model."
            )
            return None
        for number, states in enumerate(zip(*(rank["updates"] for rank in ranks.values()), strict=False), 1):
            if any(sums != states[0][0] for sums, _ in states):
                return self._explain_drift(
                    number, dict(zip(ranks, (rates for _, rates in states), strict=True)), ranks
                )
        return None

    def _explain_drift(self, update: int, rates: dict[int, list[float]], ranks: dict[int, Any]) -> Finding:
        line = next(iter(self.program.step_lines.values()))
        message = f"After step {update} of an optimizer, the ranks no longer hold the same weights."
        fix = "Every rank must make the same changes to gradients, weights and optimizer."
        if not self.wrappers:
            message += " They began alike, and no DDP wrapper or FSDP manages some of them."
            fix = "Wrap the whole model, so that the ranks average all gradients."
        if len(set(map(tuple, rates.values()))) > 1:
            listed = list_text([f"{each[0]:g} on rank {rank}" for rank, each in rates.items()])
            message += f" Their learning rates differ: {listed}."
            stepping = {rank: state["scheduler"] for rank, state in ranks.items() if state["scheduler"]}
            if 0 < len(stepping) < len(ranks):
                line, fix = Line(*next(iter(stepping.values()))), "Step the scheduler on every rank."
                message += f" This line has run only on rank {list_text(list(map(str, stepping)))}."
        return Finding._at(line, "ranks-differ", message, fix, [], DDP)

    def _unfinished_reduction(self) -> Finding | None:
        if "Expected to have finished reduction" not in str(self.error) or self.error is None:
            return None
        model, reached = self.program.model, self.edits.reached
        names = [name for name, p in model.named_parameters() if p.requires_grad and p not in reached]
        if not names or self._failed_in_backward:
            return None
        line = definition_of(model, names[0].rpartition(".")[0], in_forward=False) or raising_line(self.error)
        message = (
            "These parameters got no gradient in the last backward pass. DDP waits for all, and so raises."
        )
        fix = "Remove or freeze them. If they only rest at times, pass `find_unused_parameters=True`."
        return Finding._at(line, "missing-gradient", message, fix, names, DDP)
