"""The `helpers` package under a second name, for projects that have a `helpers` of their own.

The modules are loaded from the `helpers` folder beside this one, as `autograd_clinic.*`.
The name `helpers` is never imported, so it stays free.
"""

from pathlib import Path as _Path

_source = _Path(__file__).resolve().parent.parent / "helpers" / "__init__.py"
__path__ = [str(_source.parent)]
exec(compile(_source.read_text(encoding="utf-8"), str(_source), "exec"))
