"""What stands below a panel, and shows once a restart of the kernel has taken the panel away."""

import builtins
import symtable

from IPython import get_ipython

from autograd_clinic.render import markup

_LIVE = ".clinic-panel:not(.jupyter-widgets-disconnected)"
# Where these selectors match nothing, as on Colab, the hint simply stays in view.
_STYLE = f"""<style>
.jp-OutputArea:has({_LIVE}) .jp-OutputArea-child:has(.clinic-restart),
.jp-OutputArea:has(.clinic-restart):not(:has({_LIVE})) .jp-OutputArea-child:has(.jupyter-widgets) {{
  display: none;
}}</style>"""


def restart_hint(title: str) -> str:
    action = "choose Run All from the menu."
    if stands_alone(_running_cell()):
        action = "run this cell again (Shift+Enter)."
    note = markup.box(
        f"Panel: {title}", f"A panel ends with its kernel. To bring it back after a restart, {action}"
    )
    return f'{_STYLE}<div class="clinic-restart">{note}</div>'


def stands_alone(cell: str | None) -> bool:
    """Whether a cell's code needs no name from an earlier cell."""
    try:
        symbols = symtable.symtable(cell, "cell", "exec").get_symbols() if cell else None
    except SyntaxError:
        return False
    return symbols is not None and all(
        symbol.is_assigned() or symbol.is_imported() or hasattr(builtins, symbol.get_name())
        for symbol in symbols
    )


def _running_cell() -> str | None:
    shell = get_ipython()
    return shell.history_manager.input_hist_parsed[-1] if shell else None
