"""What `draw_graph` returns."""

from dataclasses import dataclass, replace

from .page import Panel, compose


@dataclass(repr=False, eq=False)
class Figure:
    """One or more graphs in a row. A notebook shows the picture, and a terminal the text."""

    _panels: tuple[Panel, ...]

    @property
    def svg(self) -> str:
        """The picture, as a standalone SVG document."""
        return compose(self._panels)

    def beside(self, *others: "Figure", titles: list[str] | tuple[str, ...] | None = None) -> "Figure":
        """These graphs side by side, at one scale and with one legend. `titles` replaces their own."""
        if not all(isinstance(other, Figure) for other in others):
            raise TypeError("beside() takes graphs: pass what draw_graph returned.")
        panels = [panel for figure in (self, *others) for panel in figure._panels]
        if titles is not None:
            if isinstance(titles, str) or len(titles) != len(panels):
                raise ValueError(
                    f"titles must be a list with one title for each of the {len(panels)} graphs."
                )
            panels = [replace(panel, title=str(title)) for panel, title in zip(panels, titles, strict=True)]
        return Figure(tuple(panels))

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "\n\n".join(
            f"{panel.title or 'Autograd graph'}\n{panel.description}" for panel in self._panels
        )


@dataclass(repr=False, eq=False)
class Graph(Figure):
    """The picture of one autograd graph, and what it shows. It keeps no tensor alive."""

    cut_off: list[str]  # trainable parameters that backward cannot reach
    frozen: list[str]  # parameters with requires_grad=False
    unsure: list[str]  # parameters that a reentrant checkpoint may or may not use
    kept: int  # tensors kept for backward, not counting parameters
    dropped: int  # tensors that a non-reentrant checkpoint will recompute
    detail: str  # "operations" or "modules"
