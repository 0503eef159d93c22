"""How users pick classes and groups, by index or by name."""

import difflib
import operator
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_fax._util.checks import UsageError

Selection = int | str | Sequence[int | str]
EACH = "each"


class Classes:
    """What a bound objective holds in the hyperparameters of a stored checkpoint. It is read as ``Facts``."""

    train_counts: tuple[int, ...] | None = None
    names: tuple[str, ...] | None = None
    sample_size: int | None = None
    group_names: tuple[str, ...] | None = None


def as_selection(
    name: str, selection: Selection | None, kind: str = "class"
) -> tuple[int | str, ...] | None:
    """Return the user's argument ``name`` as a tuple of indices and names."""
    if selection is None:
        return None
    entries: list[Any] = [selection]
    if isinstance(selection, Iterable) and not isinstance(selection, str):
        entries = list(selection)
    is_valid = all(isinstance(entry, str) or hasattr(entry, "__index__") for entry in entries)
    if not entries or not is_valid:
        raise UsageError(
            f"`{name}` must list one or more {kind} indices or names, but is {selection!r}."
        )
    return tuple(entry if isinstance(entry, str) else operator.index(entry) for entry in entries)


def as_groups(selection: Selection | None) -> Sequence[int | str] | None:
    """Return ``EACH`` or a tuple of groups. To pick a group that is itself called "each", users put it in a list."""
    if isinstance(selection, str) and _folded(selection) == EACH:
        return EACH
    return as_selection("groups", selection, "group")


def index_of(kind: str, entry: int | str, names: Sequence[str] | None, size: int) -> int:
    """Return the index of a class or a group. Where no name matches exactly, letter case does not matter."""
    if not isinstance(entry, str):
        if not 0 <= entry < size:
            raise UsageError(f"There is no {kind} {entry}: indices run from 0 to {size - 1}.")
        return entry
    if names is None:
        raise UsageError(
            f"{kind.title()} {entry!r} is given by name, but the data has no names. "
            f"Pass `{kind}_names=`."
        )
    matches = [k for k, name in enumerate(names) if name == entry]
    if not matches:
        matches = [k for k, name in enumerate(names) if _folded(name) == _folded(entry)]
    if len(matches) > 1:
        raise UsageError(
            f"The name {entry!r} fits the {kind} indices {matches}. Give an index instead."
        )
    if not matches:
        nearest = difflib.get_close_matches(entry, names, n=10, cutoff=0)
        raise UsageError(f"Unknown {kind} name {entry!r}. The nearest names are {nearest}.")
    return matches[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
