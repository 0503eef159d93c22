"""Matching the named columns of a table with the classes, or with the columns of another table."""

from collections.abc import Sequence
from typing import Any

from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated


def column_names(table: Any) -> tuple[str, ...]:
    """Return the names of a table's columns. An array has none, and pandas' own numbering does not count."""
    names = tuple(map(str, getattr(table, "columns", ())))
    return () if names == numbered(len(names)) else names


def numbered(size: int) -> tuple[str, ...]:
    return tuple(map(str, range(size)))


def column_order(
    what: str, names: Sequence[str], earlier: Sequence[str], *others: Sequence[str] | None
) -> list[int] | None:
    """Return the place of each expected column among ``names``, or None if the columns are taken as they come.

    Args:
        what: The table, for an error.
        names: The names of its columns, if it has any.
        earlier: The names in an earlier table of its kind, if that had any. One of the lists must then match.
        others: Further lists that the names may follow, such as the classes. The first that matches counts.

    Raises:
        UsageError: If the names match no list, and contradict one.
    """
    lists = (earlier, *others, numbered(len(names)))
    candidates = [list(known) for known in lists if known and len(known) == len(names)]
    places = {name: place for place, name in enumerate(names)}
    for known in candidates:
        if known == list(names):
            return None
        if len(places) == len(names) and places.keys() == set(known):
            return [places[name] for name in known]
    for known in candidates[:-1]:
        is_misplaced = any(places.get(name, place) != place for place, name in enumerate(known))
        if is_misplaced or known == list(earlier):
            raise UsageError(
                f"The columns of the {what} ({join_truncated(names)}) do not match those that are "
                f"expected ({join_truncated(known)}). Rename them, or pass an array in that order."
            )
    return None
