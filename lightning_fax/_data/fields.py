"""Read, replace and drop the fields of a batch, which keeps its type.

A batch is a tuple, a list, a mapping, a dataclass or any object with attributes that Lightning can move.
"""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fax._util.checks import UsageError, choice

Key = int | str
SPLITS = ("train", "val", "test")


class Usual(IntEnum):
    """A key that the user did not give: this position in a tuple, and otherwise the one field with a usual name."""

    INPUT = 0
    TARGET = 1


_USUAL_NAMES = {
    Usual.INPUT: ("image", "pixel_values", "input_ids", "x"),
    Usual.TARGET: ("label", "labels", "target", "y"),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a user's batches keep what. Keys count the fields before any is dropped."""

    input_key: Key = Usual.INPUT
    target_keys: tuple[Key, ...] = (Usual.TARGET,)
    drop_keys: tuple[Key, ...] = ()
    class_names: tuple[str, ...] | None = None
    group_keys: tuple[Key, ...] = ()
    # One value for each sample, or a mapping from a split to such values.
    groups: Any = dataclasses.field(default=None, compare=False)
    group_names: tuple[str, ...] | None = None
    overlapping_groups: bool = False
    # A key, or values in the form of `groups`.
    keep_together: Any = dataclasses.field(default=None, compare=False)
    multilabel: bool | None = None  # None leaves it to the targets

    def with_options(
        self,
        *,
        input_key: Key | None = None,
        target_key: Key | Sequence[Key] | None = None,
        class_names: Sequence[str] | None = None,
        group_key: Key | Sequence[Key] | None = None,
        groups: Any = None,
        group_names: Sequence[str] | None = None,
        overlapping_groups: bool = False,
        keep_together: Any = None,
        drop_keys: Key | Sequence[Key] = (),
        multilabel: bool | None = None,
    ) -> "Layout":
        """Return this layout with the options that a user has set. The others stay as they are."""
        if group_key is not None and groups is not None:
            raise UsageError("`group_key` and `groups` both give the groups. Keep one.")
        if isinstance(groups, int | str):
            group_key, groups = groups, None
        names = None if group_names is None else tuple(map(str, group_names))
        if names is not None and (isinstance(group_names, str) or len(set(names)) < len(names)):
            raise UsageError(
                f"`group_names` must list a different name for each group, but is {group_names!r}."
            )
        options: dict[str, Any] = {
            "input_key": input_key,
            "target_keys": None if target_key is None else as_keys(target_key),
            "class_names": None if class_names is None else tuple(map(str, class_names)),
            "groups": _by_split(groups),
            "group_names": names,
            "overlapping_groups": overlapping_groups or None,
            "keep_together": _by_split(keep_together),
            "drop_keys": tuple(dict.fromkeys((*self.drop_keys, *as_keys(drop_keys)))),
            "multilabel": multilabel,
        }
        changes = {name: value for name, value in options.items() if value is not None}
        if group_key is not None:
            changes |= {"group_keys": as_keys(group_key), "groups": None, "group_names": names}
        return dataclasses.replace(self, **changes)

    @property
    def given_keys(self) -> dict[str, Any]:
        """The ``input_key`` and ``target_key`` that the user gave, as plain values."""
        given: dict[str, Any] = {}
        if not isinstance(self.input_key, Usual):
            given["input_key"] = self.input_key
        if not isinstance(self.target_keys[0], Usual):
            given["target_key"] = list(self.target_keys)
        return given

    def resolved(self, batch: Any) -> "Layout":
        """Return this layout with the batch's own keys in place of those that were not given."""

        def own(key: Key) -> Key:
            return locate(batch, key) if isinstance(key, Usual) and has(batch, key) else key

        target_keys = tuple(map(own, self.target_keys))
        return dataclasses.replace(self, input_key=own(self.input_key), target_keys=target_keys)

    def require_groups(self, has_groups: bool) -> None:
        """Refuse held-out batches that lack the field which ``group_key`` names."""
        if self.group_keys and not has_groups:
            raise UsageError(
                f"`group_key` is {list(self.group_keys)}, but the held-out batches have no such "
                "field besides their inputs and targets. Add it to the samples, or name another."
            )

    @property
    def unit_key(self) -> Key | None:
        """The field whose value keeps rows together, where the batches have one."""
        return self.keep_together if isinstance(self.keep_together, int | str) else None

    def inputs(self, batch: Any) -> Any:
        return get(batch, self.input_key, "input_key")

    def targets(self, batch: Any) -> Any:
        return get(batch, self.target_keys[0], "target_key")

    def has_extra(self, batch: Any, key: Key) -> bool:
        """Return whether ``key`` picks a field other than the inputs and the targets.

        In a batch that lacks its last field, the key -1 would pick the targets.
        """
        main = [
            locate(batch, other)
            for other in (self.input_key, *self.target_keys)
            if has(batch, other)
        ]
        return has(batch, key) and locate(batch, key) not in main

    def dropped(self, batch: Any, strict: bool = False) -> Any:
        """Return the batch as the user's step gets it. Any split may lack the groups, and held-out ones the masks."""
        needed = [
            key
            for key in self.drop_keys
            if strict and key not in (*self.group_keys, self.unit_key)
        ]
        return drop(
            batch, [key for key in self.drop_keys if key in needed or self.has_extra(batch, key)]
        )


def as_keys(keys: Key | Sequence[Key]) -> tuple[Key, ...]:
    return (keys,) if isinstance(keys, int | str) else tuple(keys)


def _by_split(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {choice("split", split, SPLITS): part for split, part in values.items()}
    return values


def has_fields(batch: Any) -> bool:
    return isinstance(batch, Mapping | tuple | list) or _has_attributes(batch)


def keys_of(batch: Any) -> list[Key]:
    """Return the keys of a batch's fields. A batch with no fields, such as a bare tensor, is its own field 0."""
    if isinstance(batch, Mapping):
        return list(batch)
    if not _has_attributes(batch):
        return list(range(len(batch))) if has_fields(batch) else [0]
    if dataclasses.is_dataclass(batch):
        return [field.name for field in dataclasses.fields(batch)]
    if hasattr(batch, "keys"):
        return sorted(batch.keys())  # PyG gives them in no fixed order
    return list(getattr(batch, "__slots__", None) or vars(batch))


def locate(batch: Any, key: Key, argument: str = "key") -> Key:
    """Return the entry of ``keys_of(batch)`` that ``key`` means. ``argument`` names the setting in the error."""
    keys = keys_of(batch)
    names = getattr(batch, "_fields", ()) if isinstance(batch, tuple) else ()
    if isinstance(key, Usual):
        if _goes_by_name(batch, keys):
            return _usual_field(batch, keys, key)
        key = int(key)
    if key in keys:
        return key
    if key in names:
        return names.index(key)
    if isinstance(key, int) and _is_ordered(batch) and -len(keys) <= key < len(keys):
        return keys[key]
    raise UsageError(
        f"The batch ({type(batch).__name__}) has no field {key!r}. Set `{argument}` to one of "
        f"{list(names) or keys}."
    )


def _is_ordered(batch: Any) -> bool:
    """Return whether the batch's fields can be picked by position."""
    if isinstance(batch, Mapping):
        return False
    return dataclasses.is_dataclass(batch) or not _has_attributes(batch)


def _goes_by_name(batch: Any, keys: list[Key]) -> bool:
    """Return whether names tell the inputs and the targets. A dataclass goes by position unless its names disagree."""
    if not _is_ordered(batch):
        return 0 not in keys
    if not dataclasses.is_dataclass(batch):
        return False
    return any(
        set(keys) & set(names) and not set(keys[place : place + 1]) & set(names)
        for place, names in _USUAL_NAMES.items()
    )


def _usual_field(batch: Any, keys: list[Key], key: Usual) -> Key:
    found = [name for name in _USUAL_NAMES[key] if name in keys]
    if len(found) == 1:
        return found[0]
    role = key.name.lower()
    raise UsageError(
        f"Which field of the batch ({type(batch).__name__}) holds the {role}s? "
        f"{'Several have' if found else 'None has'} a usual name. Set `{role}_key` to one of "
        f"{found or keys}."
    )


def get(batch: Any, key: Key, argument: str = "key") -> Any:
    position = locate(batch, key, argument)
    if _has_attributes(batch):
        return getattr(batch, str(position))
    return batch[position] if has_fields(batch) else batch


def replace(batch: Any, changes: Mapping[Key, Any]) -> Any:
    """Return a shallow copy of ``batch`` with other values in some fields."""
    located = {locate(batch, key): value for key, value in changes.items()}
    if _has_attributes(batch):
        result, assign = (
            copy.copy(batch),
            object.__setattr__ if dataclasses.is_dataclass(batch) else setattr,
        )
        for name, value in located.items():
            assign(result, str(name), value)
        return result
    if not has_fields(batch):
        return located.get(0, batch)
    return _like(batch, {key: located.get(key, batch[key]) for key in keys_of(batch)})


def drop(batch: Any, keys: Iterable[Key]) -> Any:
    """Return a shallow copy of ``batch`` without some fields. An object's attributes become None."""
    dropped = {locate(batch, key, "drop_keys") for key in keys}
    if not dropped:
        return batch
    if _has_attributes(batch):
        return replace(batch, dict.fromkeys(dropped))
    return _like(batch, {key: batch[key] for key in keys_of(batch) if key not in dropped})


def has(batch: Any, key: Key) -> bool:
    try:
        locate(batch, key)
    except UsageError:
        return False
    return True


def _has_attributes(batch: Any) -> bool:
    if isinstance(batch, Tensor | Mapping | tuple | list):
        return False
    return dataclasses.is_dataclass(batch) or callable(getattr(batch, "to", None))


def _like(batch: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)  # keeps what a subclass holds besides its items
        for key in batch.keys() - fields.keys():
            del result[key]
        result.update(fields)
        return result
    kind: Any = type(batch)
    if isinstance(batch, Mapping):
        return kind(fields)
    if hasattr(batch, "_fields"):
        if len(fields) < len(batch):
            kind = _shorter_named_tuple(kind.__name__, tuple(batch._fields[i] for i in fields))
        return kind(*fields.values())
    return kind(fields.values())


@cache
def _shorter_named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    factory: Any = NamedTuple
    return factory(name, [(field, Any) for field in fields])
