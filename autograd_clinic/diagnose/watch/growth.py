"""Findings on what piles up: graphs, tensors and hooks."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._text import size_text
from ..._torch.loop_events import Backward
from ...observe.source import Line
from ..report import Code, Finding
from .census import Census, walk
from .holders import Variables, containers, filling_line
from .piles import LEAST_STEPS, Pile, Tag
from .sites import Site

_LESSON = "03_gradnorm"
_LEAST_PASSES = 4


@dataclass
class Holder:
    """A container of things from many steps, or one tensor that is a `chain` through them."""

    name: str
    chain: bool = False
    bounded: bool = False
    with_graph: bool = False


@dataclass
class Unused:
    """Graphs of several forward passes in a row, which a backward pass may yet use."""

    finding: Finding
    piles: list[Pile]
    turns: set[int]
    step: int


class Growth:
    """Looks for holders while the loop runs, since its variables may be gone when the watch ends."""

    def __init__(self, model: nn.Module, census: Census) -> None:
        self.model, self.census = model, census
        self.suspects: dict[Pile, Holder | None] = {}
        self.rates: dict[Pile, float] = {}  # bytes a step
        self.searched_at: dict[Pile, int] = {}
        self.backward: tuple[Site, bool] | None = None  # the last one, and whether it retained the graph
        self.in_grad: Site | None = None
        self.unused: list[Unused] = []
        self.judged: set[Pile] = set()
        self.settled: list[Finding] = []
        self.hooks: dict[Site, dict[int, RemovableHandle]] = {}
        self.hook_piles: dict[Site, int] = {}

    def before_backward(self, backward: Backward, site: Site) -> None:
        self.backward = site, backward.retains
        if backward.creates and backward.fills_grad:
            self.in_grad = site
        if self.unused:
            nodes = walk(root.grad_fn for root in backward.roots)
            turns = {tag.turn for node in nodes if (tag := self.census.node_tag(node))}
            waiting = [unused for unused in self.unused if len(unused.turns & turns) < 2]
            self.settled += [unused.finding for unused in waiting if unused.step < self.census.step - 8]
            self.unused = [unused for unused in waiting if unused.step >= self.census.step - 8]

    def end_step(self) -> None:
        tall = [pile for pile in self.census.end_step() if pile.tall]
        unnamed = not any(map(self.suspects.get, tall)) and any(pile.record <= 8 for pile in tall)
        if unnamed or any(p.record >= 4 * self.searched_at.get(p, 0) and not p.forgotten for p in tall):
            self._search(tall)
        for site, handles in list(self.hooks.items()):
            self._count_hooks(site, handles)

    def _search(self, piles: list[Pile]) -> None:
        holders = self._holders(piles, "step")
        sizes = self.census.sizes(before=self.census.step - 1)
        for pile in piles:
            self.suspects.pop(pile, None)
            self.suspects[pile], self.searched_at[pile] = holders.get(pile), pile.record
            self.rates[pile] = pile.size / pile.span if pile.feeds_itself else _rate(pile, sizes, self.census)

    def _holders(self, piles: list[Pile], unit: str) -> dict[Pile, Holder]:
        """For each pile, the variable that holds its products of the most steps, or turns."""
        variables, wanted = Variables(self.model), set(piles)
        ages: dict[tuple[Pile, str], set[int]] = defaultdict(set)
        chains: dict[Pile, Holder] = {}
        with_graph = set()
        for path, tensor in variables.tensors:
            for tag in self.census.node_tag(tensor.grad_fn), self.census.tensor_tag(tensor):
                if tag is None or tag.pile not in wanted:
                    continue
                for container in containers(path):
                    ages[tag.pile, container].add(getattr(tag, unit))
                    if tensor.grad_fn is not None:
                        with_graph.add((tag.pile, container))
                if tag.pile not in chains and self._is_chain(tensor, tag, unit):
                    chains[tag.pile] = Holder(path, chain=True, with_graph=tensor.grad_fn is not None)
        found: dict[Pile, Holder] = {}
        for (pile, name), held in sorted(ages.items(), key=lambda item: (len(item[1]), len(item[0][1]))):
            if len(held) >= 3:
                bounded = bool(variables.bounded & {name, *containers(name)})
                found[pile] = Holder(name, bounded=bounded, with_graph=(pile, name) in with_graph)
        return chains | found

    def _is_chain(self, tensor: Tensor, tag: Tag, unit: str) -> bool:
        """Whether a tensor was computed from its own earlier values."""
        if not tag.pile.of_graphs:
            return tag.pile.feeds_itself
        alike = (node for node in walk([tensor.grad_fn], 20_000) if type(node) is type(tensor.grad_fn))
        tags = filter(None, map(self.census.node_tag, alike))
        return len({getattr(other, unit) for other in tags if other.pile is tag.pile}) >= 3

    def check_passes(self) -> None:
        """Notes graphs that pile up with no backward pass between them, as in validation."""
        turns = {
            pile: {tag.turn for tag in pile.alive() if tag.step == self.census.step}
            for pile in self.census.piles
            if pile.of_graphs and pile not in self.judged and len(pile.tags) >= _LEAST_PASSES
        }
        piles = [pile for pile, alive in turns.items() if len(alive) >= _LEAST_PASSES]
        if not piles:
            return
        self.judged.update(piles)
        holders = self._holders(piles, "turn")
        pile = next((pile for pile in reversed(piles) if pile in holders), piles[-1])
        holder = holders.get(pile)
        if holder and holder.bounded:
            return
        sizes = self.census.sizes()
        size = sum(sizes.get(p.site.tensors, 0) / max(len(p.site.tensors.alive()), 1) for p in piles)
        message = (
            f"{_keeps(holder)} the graph of one forward pass after another, and no backward pass uses them. "
            f"Each pass adds a graph{_with(size)}. {_made(pile)}"
        )
        fix = "Run these passes under `torch.no_grad()`, or keep only `.detach()` or `.item()` of a result."
        finding = _finding(_line(pile, holder), "graph-growth", message, fix)
        self.unused.append(Unused(finding, piles, turns[pile], self.census.step))

    def new_hook(self, handle: RemovableHandle, site: Site) -> None:
        self.hooks.setdefault(site, {}).setdefault(self.census.step, handle)

    def _count_hooks(self, site: Site, handles: dict[int, RemovableHandle]) -> None:
        """Counts the steps whose hooks are still on the same module or tensor."""
        tables = {step: handle.hooks_dict_ref() or {} for step, handle in handles.items()}
        alive = [step for step, table in tables.items() if handles[step].id in table]
        self.hooks[site] = {step: handles[step] for step in alive[-16:]}
        together = [step for step in alive if tables[step] is tables[alive[-1]]]
        if len(alive) < len(handles):
            self.hook_piles.pop(site, None)
        elif len(together) >= LEAST_STEPS - 1:
            self.hook_piles[site] = len(tables[alive[-1]])
        if not alive:
            del self.hooks[site]

    def findings(self, finished: bool) -> list[Finding]:
        """If the loop was cut short, its last graphs might still have met their backward pass."""
        optimized = self.census.updates > 0
        growing = {pile: holder for pile, holder in self.suspects.items() if pile.grows(optimized)}
        graphs = {pile: holder for pile, holder in growing.items() if pile.of_graphs}
        found = self._graph_findings(graphs) if graphs else []
        found += self.settled + [u.finding for u in self.unused if finished or u.step < self.census.step]
        tensors = {
            pile: holder
            for pile, holder in growing.items()
            if not pile.of_graphs and (not (holder.bounded or holder.with_graph) if holder else not graphs)
        }
        found += self._tensor_findings(tensors)
        for site, count in self.hook_piles.items():
            message = (
                f"This line registers a hook again and again, and none is removed: {count} now sit on one "
                "module or tensor. All of them run in every step, and keep what they refer to alive."
            )
            fix = (
                "Register the hook once, before the loop, or call `.remove()` on the handle that it returns."
            )
            found.append(_finding(site.line, "memory-growth", message, fix))
        return list({(f.code, f.file, f.line): f for f in reversed(found)}.values())[::-1]

    def _graph_findings(self, graphs: dict[Pile, Holder | None]) -> list[Finding]:
        size = sum(self.rates.get(pile.site.tensors, 0) for pile in graphs)
        held: dict[str, tuple[Pile, Holder | None]] = {
            holder.name: (pile, holder) for pile, holder in graphs.items() if holder
        }
        last = next(reversed(graphs))
        if self.in_grad and not held:
            message = (
                "`backward(create_graph=True)` leaves a graph on each `.grad`, and the next gradient is "
                f"added to it. So `.grad` keeps the graph of every step. {_pace(last, size)}"
            )
            fix = "Use `torch.autograd.grad` instead, or set `.grad` to None after each step."
            return [_finding(self.in_grad.line, "graph-growth", message, fix)]
        found = []
        for pile, holder in list(held.values())[::-1] or [(last, None)]:
            if holder and holder.bounded:
                continue
            if holder and holder.chain:
                cause = (
                    f"`{holder.name}` is computed from its own earlier value, so it links all steps' graphs."
                )
                fix = (
                    "Use `.item()` or `.detach()` on what goes into a total or a running statistic. Detach a "
                    "state before it enters the next step."
                )
            else:
                cause = f"{_keeps(holder)} a tensor from each step together with its graph. {_made(pile)}"
                fix = "Keep `.item()` of a number, or `.detach()` of a tensor."
            if self.backward and self.backward[1]:
                cause += (
                    f" The backward pass at {self.backward[0].line} retains the graph, so it frees nothing."
                )
                fix += " Then see whether `retain_graph=True` can go."
            line = _line(pile, holder, self.backward[0] if self.backward else None)
            found.append(_finding(line, "graph-growth", f"{cause} {_pace(pile, size)}", fix))
        return found[:3]

    def _tensor_findings(self, tensors: dict[Pile, Holder | None]) -> list[Finding]:
        groups: dict[object, list[Pile]] = defaultdict(list)
        for pile in sorted(tensors, key=self.rates.__getitem__, reverse=True):
            groups[_line(pile, tensors[pile])].append(pile)
        found = []
        for piles in list(groups.values())[:3]:
            pile, rate = piles[0], sum(self.rates[pile] for pile in piles)
            message = (
                f"{_keeps(tensors[pile])} the tensors of earlier steps: about {size_text(rate)} more with "
                f"each step, for {pile.span} steps, with no sign of levelling off. {_made(pile)}"
            )
            fix = "Keep a summary such as `.mean().item()`, clear the store, or use a `deque` with `maxlen`."
            found.append(_finding(_line(pile, tensors[pile]), "memory-growth", message, fix))
        return found


def _rate(pile: Pile, sizes: dict[Pile, int], census: Census) -> float:
    steps = sorted({tag.step for tag in pile.alive() if tag.step < census.step - 1})
    if len(steps) < 2:
        return 0
    return sizes.get(pile, 0) / len(steps) * (len(steps) - 1) / (steps[-1] - steps[0])


def _line(pile: Pile, holder: Holder | None, backward: Site | None = None) -> Line | None:
    site = pile.site
    if holder is None:
        return site.line
    if holder.chain:
        return site.line_beside(backward) if backward and "." not in holder.name else site.line
    files = {line.file for _, line in site.stack}
    lines = (filling_line(holder.name, files, line) for _, line in site.stack)
    return next(filter(None, lines), site.line)


def _keeps(holder: Holder | None) -> str:
    return f"`{holder.name}` keeps" if holder else "Something that watch cannot name keeps"


def _made(pile: Pile) -> str:
    return f"They are made at {pile.site.line}."


def _with(size: float) -> str:
    return f" and at least {size_text(size)} of tensors" if size >= 1 else ""


def _pace(pile: Pile, size: float) -> str:
    every = pile.pause + 1 if pile.span > 1.5 * pile.record else 1
    return (
        f"{'Each step adds' if every <= 1 else f'Every {every} steps add'} a graph{_with(size * every)}; "
        f"those of {'at least ' * pile.closed}{pile.record} steps were alive at once."
    )


def _finding(line: Line | None, code: Code, message: str, fix: str) -> Finding:
    return Finding._at(line, code, message, fix, [], _LESSON)
