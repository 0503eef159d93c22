"""Reading each row's group and ``keep_together`` value from whatever form the user has them in."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._data.fields import Layout
from lightning_fax._data.groups import GroupKey
from lightning_fax._util.checks import UsageError

_LISTS = (list, tuple, set, frozenset, np.ndarray)
_MISSING = ("None", "nan", "<NA>", "NaT")


def group_keys(columns: list[Any], layout: Layout) -> list[GroupKey]:
    """Return each sample's group. Several fields, or the columns of a table, are crossed, except for named flags."""
    if layout.overlapping_groups or (len(columns) == 1 and _are_named_flags(columns[0], layout)):
        return _combinations(columns, layout)
    flat = []
    for column in columns:
        table = _as_objects(column)
        if table.ndim not in (1, 2):
            raise UsageError(
                "Each sample needs one group, as an integer or a string. Check `group_key` or "
                "`groups`."
            )
        flat += table.reshape(len(table), -1).T.tolist()
    if any(isinstance(value, _LISTS) for column in flat for value in column):
        raise UsageError(
            "Some samples have a list of groups. If groups may overlap, set "
            "`overlapping_groups=True`. For `audit` and `compare`, set it on a `SelMixDataModule` "
            "around your data."
        )
    names = layout.group_names if len(flat) == 1 else None
    spelled = []
    for column in flat:
        name_of = {value: _name(value, names) for value in set(column)}
        spelled.append([name_of[value] for value in column])
    return [" / ".join(row) for row in zip(*spelled, strict=True)]


def groups_in_batch(layout: Layout, batch: Any) -> list[GroupKey] | None:
    """Return the groups that the batch's own fields give, or None where it lacks one of them."""
    keys = layout.group_keys
    if not keys or not all(layout.has_extra(batch, key) for key in keys):
        return None
    return group_keys([fields.get(batch, key) for key in keys], layout)


def unit_keys(values: Any) -> list[Hashable]:
    """Return the values of ``keep_together`` as a list. A row whose value is missing stands alone."""
    listed = _as_objects(values)
    if listed.ndim == 2 and listed.shape[1] == 1:
        listed = listed[:, 0]
    if listed.ndim != 1:
        raise UsageError(
            "`keep_together` must give one value for each sample, such as a patient's number."
        )
    # A table that was read as text spells a missing value out.
    return [object() if str(value).strip() in ("", *_MISSING) else value for value in listed]


def unit_codes(keys: Iterable[Hashable]) -> Tensor:
    """Return each row's unit as a number from 0."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.long)


def _are_named_flags(values: Any, layout: Layout) -> bool:
    """Return whether ``values`` is a table of 0 and 1 whose columns each have a group's name.

    Two such columns of a data frame are more often two attributes to be crossed, such as sex and smoking.
    """
    table = _as_objects(values)
    if table.ndim != 2 or table.shape[1] < 2:
        return False
    has_headers = hasattr(values, "columns") and table.shape[1] > 2
    is_named = has_headers or len(layout.group_names or ()) == table.shape[1]
    return is_named and all(isinstance(value, Real) and value in (0, 1) for value in table.flat)


def _combinations(columns: list[Any], layout: Layout) -> list[GroupKey]:
    """Return each sample's groups, given a table of flags, a field for each flag, or lists of groups."""
    given = columns[0]
    headers = getattr(given, "columns", None)
    if len(columns) > 1:
        given = zip(*map(_as_list, columns), strict=True)
        headers = layout.group_keys
    rows: list[Any] = [[] if _is_missing(row) else row for row in _as_list(given)]
    for row in rows:
        if not isinstance(row, _LISTS):
            raise UsageError(
                "With `overlapping_groups=True`, each sample needs a row of flags or a list of "
                f"its groups, but one has {row!r}. Split a text like 'a;b' into a list."
            )
    is_table = headers is not None or getattr(given, "ndim", 1) == 2
    widths = {len(row) for row in rows}
    values = {value for row in rows for value in row}
    has_sets = any(isinstance(row, set | frozenset) for row in rows)
    if len(widths) == 1 and values <= {0, 1} and not has_sets and (is_table or max(widths) > 1):
        names = layout.group_names or [*map(str, range(*widths) if headers is None else headers)]
        if len(names) != max(widths):
            raise UsageError(
                f"`group_names` has {len(names)} names for {max(widths)} columns of flags. Name "
                "each one."
            )
        return [tuple(sorted(set(itertools.compress(names, row)))) for row in rows]
    if is_table and not any(isinstance(value, str) for value in values):
        raise UsageError(
            "With `overlapping_groups=True`, a table of numbers must hold only flags: 0 or 1."
        )
    name_of = {v: _name(v, layout.group_names) for v in values if not _is_missing(v)}
    return [tuple(sorted({name_of[v] for v in row if v in name_of})) for row in rows]


def _as_objects(values: Any) -> np.ndarray:
    return np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)


def _as_list(values: Any) -> list[Any]:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    rows = values.tolist() if hasattr(values, "tolist") else values
    return [row.tolist() if isinstance(row, Tensor) else row for row in rows]


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not isinstance(value, _LISTS) and str(value) in _MISSING


def _name(value: Any, names: Sequence[str] | None) -> str:
    value = value.item() if hasattr(value, "item") else value
    if _is_missing(value):
        return "missing"
    if not isinstance(value, int | float):
        return str(value).strip()
    if value % 1:
        raise UsageError(
            f"A group is an integer or a string, but one is {value:g}. Put a measurement such as "
            "age into bins first."
        )
    if names is None:
        return str(value if isinstance(value, bool) else int(value))
    if not 0 <= value < len(names):
        raise UsageError(
            f"`group_names` has {len(names)} names, but one sample is of group {value:g}. Name "
            "each one."
        )
    return names[int(value)]
