"""Each sample's group, by name, and the order of those names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._core import fields
from lightning_fax._core.checks import UsageError, choice

_MISSING = "missing"
CANNOT_FOLLOW = "so a list of groups cannot follow it. Turn that off, or put the groups in the batch: `group_key`."
SPLITS = ("train", "val", "test")
_MOST_GROUPS = 10_000
_FEW_GROUPS = 8


def grouping(group_key: Any, groups: Any, group_names: Sequence[str] | None) -> dict[str, Any]:
    """Return the user's three options as fields of a ``Layout``."""
    if group_key is not None and groups is not None:
        raise UsageError("`group_key` and `groups` both give the groups. Keep one.")
    if isinstance(groups, Mapping):
        groups = {choice("split", split, SPLITS): values for split, values in groups.items()}
    names = None if group_names is None else tuple(map(str, group_names))
    if names is not None and (isinstance(group_names, str) or len(set(names)) < len(names)):
        raise UsageError(f"`group_names` must list a different name for each group, but is {group_names!r}.")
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


def of_batch(layout: fields.Layout, batch: Any, listed: Iterator[list[str]] | None) -> list[str] | None:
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
    """Return the distinct names: those of ``group_names`` in its order, and the rest sorted, 2 before 10."""
    places = {name: place for place, name in enumerate(layout.group_names or ())}

    def key(name: str) -> Any:
        return places.get(name, len(places)), re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    found = set(names)  # a named group that this split lacks keeps its place, so a number means the same in all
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
    """A table with a row a sample is several columns, too."""
    tables = [np.asarray(c.tolist() if isinstance(c, Tensor) else c, dtype=object) for c in columns]
    if any(table.ndim not in (1, 2) for table in tables):
        raise UsageError("Each sample needs one group, as an integer or a string. Check `group_key` or `groups`.")
    flat = [column.tolist() for table in tables for column in table.reshape(len(table), -1).T]
    names = layout.group_names if len(flat) == 1 else None
    spelled = [{value: _name(value, names) for value in set(column)} for column in flat]
    return [
        " / ".join(known[value] for known, value in zip(spelled, row, strict=True)) for row in zip(*flat, strict=True)
    ]


def _name(value: Any, names: Sequence[str] | None) -> str:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str) or not isinstance(value, int | float) or value != value:
        text = str(value).strip()
        return _MISSING if not text or (not isinstance(value, str) and text in ("None", "nan", "<NA>")) else text
    if value % 1:
        raise UsageError(
            f"A group is an integer or a string, but one is {value:g}. Put a measurement such as age into bins first."
        )
    if names is not None and not 0 <= value < len(names):
        raise UsageError(f"`group_names` has {len(names)} names, but one sample is of group {value:g}. Name each one.")
    return names[int(value)] if names else str(value if isinstance(value, bool) else int(value))
