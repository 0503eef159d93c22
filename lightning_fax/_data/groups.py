"""Each sample's group, by name, and the order of those names."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._util.checks import UsageError, choice

_MISSING = "missing"
CANNOT_FOLLOW = "so a list of groups cannot follow it. Turn that off, or put the groups in the batch: `group_key`."
SPLITS = ("train", "val", "test")
_MOST_GROUPS = 10_000
_FEW_GROUPS = 8
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_COMBINATION = "groups "  # followed by a JSON list, this names all the groups that a sample is in


class Overlap(NamedTuple):
    """Groups that overlap. Each combination of them is counted, searched and resampled as a group of its own.

    A combination's name lists its groups, so whatever passes names on, or stores them, keeps the overlap too.

    Attributes:
        names: The user's groups.
        members: Those groups by combinations: whether the group is part of the combination.
    """

    names: tuple[str, ...]
    members: Tensor

    def add_up(self, values: Tensor, dim: int) -> Tensor:
        """Turn the dimension ``dim`` of ``values`` from combinations into groups."""
        return (values.movedim(dim, -1) @ self.members.T.to(values)).movedim(-1, dim)


@lru_cache(16)
def overlap_of(names: tuple[str, ...] | None) -> Overlap | None:
    """Return the groups that these combinations are made of, or None if the names are those of ordinary groups."""
    if not names or not all(name.startswith(f"{_COMBINATION}[") for name in names):
        return None
    listed = [json.loads(name.removeprefix(_COMBINATION)) for name in names]
    groups = tuple(dict.fromkeys(group for part in listed for group in part))
    if not groups:
        raise UsageError(
            "With `overlapping_groups=True`, no sample is in any group. Check the flags or the lists."
        )
    return Overlap(groups, torch.tensor([[group in part for part in listed] for group in groups]))


def grouping(group_key: Any, groups: Any, group_names: Sequence[str] | None) -> dict[str, Any]:
    """Return the user's three options as fields of a ``Layout``."""
    if group_key is not None and groups is not None:
        raise UsageError("`group_key` and `groups` both give the groups. Keep one.")
    if isinstance(groups, Mapping):
        groups = {choice("split", split, SPLITS): values for split, values in groups.items()}
    names = None if group_names is None else tuple(map(str, group_names))
    if names is not None and (isinstance(group_names, str) or len(set(names)) < len(names)):
        raise UsageError(
            f"`group_names` must list a different name for each group, but is {group_names!r}."
        )
    return {
        "group_keys": () if group_key is None else fields.as_keys(group_key),
        "groups": groups,
        "group_names": names,
    }


def in_batch(layout: fields.Layout, batch: Any) -> list[str] | None:
    """Return the groups that the batch's own fields give, crossed, or None where it lacks one of them."""
    if not layout.group_keys or not all(layout.has_extra(batch, key) for key in layout.group_keys):
        return None
    return named([fields.get(batch, key) for key in layout.group_keys], layout)


def of_batch(
    layout: fields.Layout, batch: Any, listed: Iterator[list[str]] | None
) -> list[str] | None:
    """Return a batch's groups: the next of ``listed``, or else those in its own fields."""
    if listed is None:
        return in_batch(layout, batch)
    if len(found := next(listed)) != len(layout.targets(batch)):
        raise UsageError(f"A batch has lost or gained samples, {CANNOT_FOLLOW}")
    return found


def require(layout: fields.Layout, found: list[str] | None) -> None:
    if found is None and layout.group_keys:
        raise UsageError(
            f"`group_key` is {list(layout.group_keys)}, but the held-out batches have no such field besides their "
            "inputs and targets. Add it to the samples, or name another."
        )


def in_order(names: Iterable[str], layout: fields.Layout) -> tuple[str, ...]:
    """Return the distinct names: those of ``group_names`` in its order, and the rest sorted, 2 before 10.

    Where groups overlap, each group alone comes first, in that order, and then the other combinations.
    """
    places = {name: place for place, name in enumerate(layout.group_names or ())}

    def key(name: str) -> Any:
        return (
            places.get(name, len(places)),
            re.sub(r"\d+", lambda digits: digits[0].zfill(20), name),
            name,
        )

    found = set(
        names
    )  # a named group that this split lacks keeps its place, so a number means the same in all
    if overlap := overlap_of(tuple(sorted(found))):
        alone = [_combination([name]) for name in in_order(overlap.names, layout)]
        return (*alone, *sorted(found.difference(alone)))
    return tuple(sorted(found.union(places) if found & places.keys() else found, key=key))


def numbered(groups: Sequence[str], names: Sequence[str]) -> Tensor:
    """Return each sample's place in ``names``, or -1."""
    places = {name: place for place, name in enumerate(names)}
    return torch.tensor([places.get(name, -1) for name in groups], dtype=torch.long)


def check_number(groups: int, samples: float) -> None:
    if groups > min(_MOST_GROUPS, max(samples / 2, _FEW_GROUPS)):
        raise UsageError(
            f"There are {groups:,} groups or more, so these look like ids of single samples. A group is a site, a "
            f"device or a sex, with many samples, and the limit is {_MOST_GROUPS:,}. Check `group_key` or `groups`."
        )


def named(columns: list[Any], layout: fields.Layout) -> list[str]:
    """Return the name of each sample's group. Several columns, or the columns of a table, are crossed."""
    if layout.overlapping_groups:
        return _combinations(columns, layout)
    tables = [
        np.asarray(c.tolist() if isinstance(c, Tensor) else c, dtype=object) for c in columns
    ]
    if any(table.ndim not in (1, 2) for table in tables):
        raise UsageError(
            "Each sample needs one group, as an integer or a string. Check `group_key` or `groups`."
        )
    flat = [column.tolist() for table in tables for column in table.reshape(len(table), -1).T]
    if any(isinstance(value, _LISTS) for column in flat for value in column):
        raise UsageError(
            "Some samples have a list of groups. If groups may overlap, set `overlapping_groups=True`."
        )
    names = layout.group_names if len(flat) == 1 else None
    spelled = [{value: _name(value, names) for value in set(column)} for column in flat]
    return [
        " / ".join(known[value] for known, value in zip(spelled, row, strict=True))
        for row in zip(*flat, strict=True)
    ]


def _combinations(columns: list[Any], layout: fields.Layout) -> list[str]:
    """Name each sample's combination of groups, given a table of flags, a field for each flag, or lists of groups."""
    given, headers = columns[0], getattr(columns[0], "columns", None)
    if len(columns) > 1:
        given, headers = (
            zip(*(_as_list(column) for column in columns), strict=True),
            layout.group_keys,
        )
    rows: list[Any] = [[] if _is_missing(row) else row for row in _as_list(given)]
    if not all(isinstance(row, _LISTS) for row in rows):
        raise UsageError(
            "With `overlapping_groups=True`, each sample needs a row of flags or a list of its groups, but one has "
            f"{next(row for row in rows if not isinstance(row, _LISTS))!r}. Split a text like 'a;b' into a list."
        )
    is_table = headers is not None or getattr(given, "ndim", 1) == 2
    widths, values = {len(row) for row in rows}, {value for row in rows for value in row}
    are_flags = (
        len(widths) == 1
        and values <= {0, 1}
        and not any(isinstance(row, set | frozenset) for row in rows)
    )
    if not are_flags or not (is_table or max(widths) > 1):
        if is_table and not any(isinstance(value, str) for value in values):
            raise UsageError(
                "With `overlapping_groups=True`, a table of numbers must hold only flags: 0 or 1."
            )
        spelled = {
            value: _name(value, layout.group_names) for value in values if not _is_missing(value)
        }
        return [_combination(spelled[value] for value in row if value in spelled) for row in rows]
    names = layout.group_names or tuple(
        map(str, range(max(widths)) if headers is None else headers)
    )
    if len(names) != max(widths):
        raise UsageError(
            f"`group_names` has {len(names)} names for {max(widths)} columns of flags. Name each one."
        )
    return [_combination(itertools.compress(names, row)) for row in rows]


def _combination(groups: Iterable[str]) -> str:
    return _COMBINATION + json.dumps(sorted(set(groups)), ensure_ascii=False)


def _as_list(values: Any) -> list[Any]:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    rows = values.tolist() if hasattr(values, "tolist") else values
    return [row.tolist() if isinstance(row, Tensor) else row for row in rows]


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not isinstance(value, _LISTS) and str(value) in ("None", "nan", "<NA>")


def _name(value: Any, names: Sequence[str] | None) -> str:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str) or not isinstance(value, int | float) or value != value:
        return _MISSING if _is_missing(value) else str(value).strip()
    if value % 1:
        raise UsageError(
            f"A group is an integer or a string, but one is {value:g}. Put a measurement such as age into bins first."
        )
    if names is not None and not 0 <= value < len(names):
        raise UsageError(
            f"`group_names` has {len(names)} names, but one sample is of group {value:g}. Name each one."
        )
    return names[int(value)] if names else str(value if isinstance(value, bool) else int(value))
