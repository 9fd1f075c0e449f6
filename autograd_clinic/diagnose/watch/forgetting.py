"""Lets go of models and optimizers that the loop has replaced, so that watching keeps none alive."""

from collections.abc import Collection, Iterable


def forget(gone: Collection[object], holders: Iterable[object]) -> None:
    """Take these things out of every table that the holders have, also where they are part of a key."""
    identities = set(map(id, gone))
    for table in (value for holder in holders for value in vars(holder).values()):
        if isinstance(table, dict | set):
            for key in list(table):
                if any(id(part) in identities for part in (key if type(key) is tuple else (key,))):
                    table.remove(key) if isinstance(table, set) else table.pop(key)
