"""Phrases that the checks share."""

from collections.abc import Collection, Iterable

from autograd_clinic._text import names_text

WHOLE_MODEL = "the model"


def percent_text(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def parts_text(names: Collection[str], among: Iterable[str]) -> str:
    """Parameters as the largest modules that they make up whole, such as "`backbone.stage1` and `neck`"."""
    others = [name for name in among if name not in names]
    if not others:
        return WHOLE_MODEL

    def whole_part(name: str) -> str:
        steps = name.split(".")
        prefixes = (".".join(steps[:length]) for length in range(1, len(steps)))
        return next((p for p in prefixes if not any(other.startswith(p + ".") for other in others)), name)

    return names_text(list(dict.fromkeys(whole_part(name) for name in among if name in names)))
