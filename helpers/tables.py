"""The tables of results that lessons show."""

from collections.abc import Mapping, Sequence

from autograd_clinic._text import table_text
from autograd_clinic.render import markup
from autograd_clinic.render.display import TextAndHtml

_NEEDS_EXPONENT = 1000  # from here on, three significant digits would print as 1.00e+03


def table(
    rows: Mapping[object, Mapping[str, object]] | Sequence[Mapping[str, object]], title: str = ""
) -> TextAndHtml:
    """A table from a list of rows, or from a dict of named rows. Each row maps column names to values."""
    records = [{"": name, **row} for name, row in rows.items()] if isinstance(rows, Mapping) else rows
    if not records:
        raise ValueError("There is nothing to put in the table: give it at least one row.")
    columns = list(dict.fromkeys(column for record in records for column in record))
    cells = [columns, *([_cell(record.get(column, "")) for column in columns] for record in records)]
    return TextAndHtml(f"{title}\n{table_text(cells)}".lstrip("\n"), markup.table(cells, title))


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if value == 0:
        return "0"
    if abs(value) >= _NEEDS_EXPONENT:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".")
