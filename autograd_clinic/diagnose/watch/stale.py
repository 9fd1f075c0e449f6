"""Explains "backward through the graph a second time" and "modified by an inplace operation"."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch.loop_events import Backward, birth, clock, complaints, output_shape
from ...observe.source import Line
from ..report import Finding
from .census import Census, walk
from .holders import Variables
from .sites import Site

_FREED, _CHANGED = "a second time", "modified by an inplace operation"


class Crossing(NamedTuple):
    """A tensor through which backward enters the stale part of a graph: an output of `node`."""

    node: Any
    output: int


class Stale:
    def __init__(self, model: nn.Module, census: Census) -> None:
        self.model, self.census = model, census
        self.findings: dict[Line | None, Finding] = {}
        self.start = clock()
        self.last_call: dict[Site, int] = {}  # the clock at each site's last backward pass
        self.last_free: tuple[Site | None, int] = None, self.start
        self.updates: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()

    def run(self, backward: Backward, site: Site, run: Callable[[], Any]) -> Any:
        """A failed pass frees nodes too, so a site's first call notes the freed ones beforehand."""
        freed = self._freed(backward) if self.last_call and site not in self.last_call else None
        now = clock()
        try:
            result = run()
        except RuntimeError as error:
            if _FREED in str(error):
                self._second_time(backward, site, freed or self._freed(backward))
            elif _CHANGED in str(error):
                self._changed(backward, site)
            raise
        self.last_call[site] = now
        if not backward.retains:
            self.last_free = site, now
        return result

    def _freed(self, backward: Backward) -> list[Any]:
        old = (node for node in _nodes(backward) if birth(node) < self.last_free[1])
        return [node for node in old if any(_FREED in text for text, _ in complaints(node))]

    def _second_time(self, backward: Backward, site: Site, freed: list[Any]) -> None:
        earlier, time = self.last_free
        newest = max(freed, key=birth, default=None)
        if newest is None:
            message = (
                "This backward pass runs into a graph that another one has freed, perhaps in a checkpoint."
            )
            self._find(
                site.line, message, "Add the losses and call `backward()` once, or detach what is shared."
            )
            return
        iteration = self.last_call.get(site, self.start)
        if birth(newest) < iteration and (crossing := _crossing(backward, newest, iteration)):
            self._carried(crossing, site, "An earlier backward pass has freed that graph.")
            return
        crossing = _crossing(backward, newest, time) or Crossing(newest, 0)
        name, line = self._identify(crossing, site)
        before = f"the one at {earlier.line}" if earlier and earlier is not site else "an earlier one"
        message = (
            f"Two backward passes go through the graph of {name}, which {_made(line)}. The pass at "
            f"{site.line} finds its saved tensors freed by {before}."
        )
        fix = (
            "Add the losses and call `backward()` once. If one loss should not train what made this tensor, "
            "give it a `.detach()` of it. Otherwise compute the tensor again for each backward pass."
        )
        self._find(line or site.line, message, fix)

    def _carried(self, crossing: Crossing, site: Site, effect: str) -> None:
        name, line = self._identify(crossing, site)
        tag = self.census.node_tag(crossing.node)
        if tag and any(other.step > tag.step for other in tag.pile.alive()):
            cause = f"This line makes {name}, which enters the next step with its graph attached."
            fix = "Detach it between steps, as in `state = state.detach()`, or start it afresh in each step."
        else:
            cause = f"A later step reuses {name}, which {_made(line)}, with the graph that it had then."
            fix = "Compute it inside the loop. If it should not be trained, or is only a memory, detach it."
        self._find(line or site.line, f"{cause} {effect} So the backward pass at {site.line} fails.", fix)

    def _changed(self, backward: Backward, site: Site) -> None:
        broken = [(n, t) for n in _nodes(backward) for text, t in complaints(n) if _CHANGED in text]
        node, tensor = max(broken, key=lambda pair: birth(pair[0]), default=(None, None))
        block = None if tensor is None else self.census.block(tensor)
        writer = block.writer if block is not None else None
        names = [name for name, p in self.model.named_parameters() if _share(p, tensor)]
        stepped = [
            step
            for optimizer, step in self.updates.items()
            if any(_share(p, tensor) for group in optimizer.param_groups for p in group["params"])
        ]
        writer = stepped[-1] if stepped else writer
        iteration = self.last_call.get(site, self.start)
        if (
            node is not None
            and birth(node) < iteration
            and (crossing := _crossing(backward, node, iteration))
        ):
            since = (
                f"Since then, {writer.line if writer else 'something'} has changed a tensor that it saved."
            )
            self._carried(crossing, site, since)
            return
        tag = self.census.node_tag(node)
        user = f"`{node.name()}`" if node else "an operation"
        user += f" (from {tag.pile.site.line})" if tag else ""
        if names or stepped:
            what = f"`{names[0]}`" if names else "a parameter"
            fix = "Finish every backward pass before this update, or run the forward pass again after it."
        else:
            held = (path for path, other in Variables(self.model).tensors if _share(other, tensor))
            what = next((f"`{path}`" for path in held), "a tensor")
            fix = "Write it out of place (`x = x + y`, `inplace=False`), or change a `.clone()`."
        message = (
            f"{'This line' if writer else 'An unseen operation'} changes {what} in place, after the "
            f"forward pass has saved it for {user}. The backward pass at {site.line} needs the old values."
        )
        self._find((writer or site).line, message, fix, names)

    def _identify(self, crossing: Crossing, site: Site) -> tuple[str, Line | None]:
        """The tensor's variable and line. A variable that has moved on holds a later tensor of its kind."""
        tag = self.census.node_tag(crossing.node)
        shape = output_shape(*crossing)
        ranked: list[tuple[tuple[bool, ...], int, str]] = []
        for place, tensor in Variables(self.model).tensors:
            node, other = tensor.grad_fn, self.census.node_tag(tensor.grad_fn)
            alike = tag and other and other.pile is tag.pile and type(node) is type(crossing.node)
            if node is crossing.node or alike:
                flaws = node is not crossing.node, tensor.output_nr != crossing.output, tensor.shape != shape
                ranked.append((flaws, len(ranked), place))
        path = min(ranked)[2] if ranked else None
        name = f"`{path}`" if path else "a tensor"
        if tag is None:
            return name, None
        return name, tag.pile.site.line if "." in (path or "") else tag.pile.site.line_beside(site)

    def _find(self, line: Line | None, message: str, fix: str, parameters: list[str] | None = None) -> None:
        finding = Finding._at(line, "stale-graph", message, fix, parameters or [], "04_accumulation")
        self.findings.setdefault(line, finding)


def _nodes(backward: Backward) -> list[Any]:
    return list(walk(root.grad_fn for root in backward.roots))


def _crossing(backward: Backward, culprit: Any, time: int) -> Crossing | None:
    """Where nodes made since `time` use an older tensor that has `culprit` in its graph."""
    edges = {
        Crossing(parent, output)
        for node in _nodes(backward)
        if birth(node) >= time
        for parent, output in node.next_functions
        if parent is not None and birth(parent) < time
    }
    newest_first = sorted(edges, key=lambda edge: (-birth(edge.node), edge.output))
    return next((edge for edge in newest_first if culprit in walk([edge.node])), None)


def _made(line: Line | None) -> str:
    return f"was made at {line}" if line else "was made where watch could not see it, as before the block"


def _share(one: Tensor, other: Tensor | None) -> bool:
    try:
        return other is not None and one.untyped_storage() is other.untyped_storage()
    except (RuntimeError, ValueError):  # sparse or lazy
        return False
