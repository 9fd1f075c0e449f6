"""What `fit_memory` chose."""

import inspect
import textwrap
from dataclasses import dataclass, field

from torch import nn

from .._text import device_text, size_text, table_text
from ..memory.trace import Trace
from . import careful
from .wrapping import Checkpointed, Recipe, detach_all


@dataclass(repr=False, eq=False)
class Plan:
    """`blocks` names the modules to checkpoint, and `trace` is one measured training step with them."""

    budget: int
    trace: Trace
    notes: list[str]
    _model: nn.Module
    _recipes: dict[str, Recipe]
    _table: list[tuple[str, ...]]
    _wrappers: list[Checkpointed] = field(default_factory=list)

    @property
    def blocks(self) -> list[str]:
        return list(self._recipes)

    @property
    def total_peak(self) -> int:
        """Bytes, with parameters, gradients and optimizer state."""
        return self.trace.total_peak

    def apply(self) -> None:
        """Checkpoint the blocks, in place of any plan that was applied before."""
        blocks = [self._model.get_submodule(name) for name in self._recipes]
        detach_all(self._model)
        self._wrappers = list(map(Checkpointed, blocks, self._recipes.values()))
        for wrapper in self._wrappers:
            wrapper.attach()

    def undo(self) -> None:
        """Remove this plan's checkpoints, if they are on."""
        while self._wrappers:
            self._wrappers.pop().detach()

    @property
    def code(self) -> str:
        """Plain PyTorch that does to a variable named `model` what `apply` does."""
        parts = []
        if any(recipe.careful for recipe in self._recipes.values()):
            parts.append(inspect.getsource(careful).split("\n", 1)[1].strip() + "\n")
        if not all(recipe.careful for recipe in self._recipes.values()):
            imports = "from functools import partial"
            parts.insert(
                0, imports if parts else f"{imports}\n\nfrom torch.utils.checkpoint import checkpoint"
            )
        for recipe in dict.fromkeys(self._recipes.values()):
            names = [name for name in self._recipes if self._recipes[name] == recipe]
            listed = repr(names)
            if len(listed) > 80:
                listed = "[\n" + "".join(f"    {name!r},\n" for name in names) + "]"
            wrapped = "partial(checkpoint, block.forward, use_reentrant=False)"
            if recipe.careful:
                extra = f", overwritten={recipe.overwritten!r}" * bool(recipe.overwritten)
                wrapped = f"careful_checkpoint(block, block.forward{extra})"
            parts.append(
                f"for name in {listed}:\n    block = model.get_submodule(name)\n    block.forward = {wrapped}"
            )
        return "\n\n".join(parts)

    def _headline(self) -> str:
        if not self._recipes:
            return "fit_memory: the step fits as it is"
        return f"fit_memory: checkpoint {len(self._recipes)} of {len(self._table) - 1} blocks"

    def _paragraphs(self) -> list[str]:
        measured = (
            f"On {device_text(self.trace.device)}, a training step with this plan has a measured total "
            f"peak of {size_text(self.total_peak)}. The budget is {size_text(self.budget)}."
        )
        applied = self._wrappers and all(vars(w.block).get("forward") is w for w in self._wrappers)
        status = "The plan is applied; `undo()` removes it." if applied else "Call `apply()` to use the plan."
        return [measured, *self.notes, *[status] * bool(self._recipes)]

    def __repr__(self) -> str:
        parts = [self._headline(), *(textwrap.fill(text, 100) for text in self._paragraphs())]
        if self._recipes:
            parts += [table_text(self._table), "The same in plain PyTorch:", self.code]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        from ..render.plan import plan_html

        return plan_html(self)
