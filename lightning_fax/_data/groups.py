"""Each sample's group, such as its site or its sex. Groups may overlap."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._util.checks import UsageError

# A sample's group by name or, where groups may overlap, the sorted names of all the groups that it is in.
GroupKey = str | tuple[str, ...]

_MOST_GROUPS = 10_000
_FEW_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of some rows.

    Every row is counted, searched and resampled in exactly one part. Without overlap, the parts are the user's groups.
    With overlap, each combination of groups is a part, and ``add_up`` turns parts into groups.

    Attributes:
        keys: What each part stands for.
        names: The user's groups.
        members: With overlap, a table of groups by parts: whether the part lies in the group. Otherwise None.
        codes: Each row's part, as an index into ``keys``, or -1 where it is in none of them.
    """

    keys: tuple[GroupKey, ...]
    names: tuple[str, ...]
    members: Tensor | None
    codes: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    @classmethod
    def from_keys(cls, keys: Iterable[str | Sequence[str]]) -> "Groups":
        """Return groups with these parts in this order, and no rows."""
        parts = tuple(key if isinstance(key, str) else tuple(key) for key in keys)
        if all(isinstance(part, str) for part in parts):
            return cls(parts, tuple(map(str, parts)), None)
        names = tuple(dict.fromkeys(name for part in parts for name in part))
        places = {name: place for place, name in enumerate(names)}
        members = torch.zeros(len(names), len(parts), dtype=torch.bool)
        groups = [places[name] for part in parts for name in part]
        members[groups, [place for place, part in enumerate(parts) for _ in part]] = True
        return cls(parts, names, members)

    @classmethod
    def of(cls, values: Sequence[GroupKey], order: Sequence[str] | None = None) -> "Groups":
        """Return the groups of rows that have these values. ``order`` is the user's ``group_names``."""
        return cls.from_keys(in_order(values, order)).with_rows(values)

    @property
    def size(self) -> int:
        """The number of parts."""
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> "Groups":
        return replace(self, codes=self.codes[rows])

    def with_rows(self, values: Iterable[GroupKey]) -> "Groups":
        """Return these parts with other rows."""
        places = {key: place for place, key in enumerate(self.keys)}
        codes = [places.get(value, -1) for value in values]
        return replace(self, codes=torch.tensor(codes, dtype=torch.long))

    def with_rows_of(self, other: "Groups") -> "Groups":
        """Return these parts with the rows of ``other``, which may number its parts differently."""
        translation = self.with_rows(other.keys).codes
        return replace(self, codes=translation[other.codes].where(other.codes >= 0, -1))

    def add_up(self, values: Tensor, dim: int) -> Tensor:
        """Turn the dimension ``dim`` of ``values`` from parts into the user's groups."""
        if self.members is None:
            return values
        return (values.movedim(dim, -1) @ self.members.T.to(values)).movedim(-1, dim)

    def memberships(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return a place in ``rows`` and one of the user's groups, for each time that a row is in a group."""
        if self.members is None:
            return torch.arange(len(rows)), self.codes[rows]
        groups, places = self.members[:, self.codes[rows]].nonzero().T
        return places, groups

    def masks(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name of each of the user's groups, and a mask of its rows."""
        for place, name in enumerate(self.names):
            in_group = (
                self.codes == place if self.members is None else self.members[place, self.codes]
            )
            yield name, in_group & (self.codes >= 0)

    def check(self, samples: float) -> None:
        """Refuse the groups of a whole split of so many samples, if they cannot be what the user meant."""
        if self.keys and not self.names:
            raise UsageError(
                "With `overlapping_groups=True`, no sample is in any group. Check the flags or "
                "the lists."
            )
        check_number(self.keys, samples)


def names_in(keys: Iterable[GroupKey]) -> set[str]:
    """Return the user's groups that these parts lie in."""
    return {name for key in keys for name in ([key] if isinstance(key, str) else key)}


def check_number(keys: Sequence[GroupKey], samples: float) -> None:
    """Refuse so many groups that they must be the ids of samples. Their combinations may be as many as the samples."""
    groups = len(names_in(keys))
    groups_a_sample = max((len(key) for key in keys if isinstance(key, tuple) and key), default=1)
    if groups > min(_MOST_GROUPS, max(samples * groups_a_sample / 2, _FEW_GROUPS)):
        raise UsageError(
            f"There are {groups:,} groups or more, so these look like ids of single samples. A "
            "group is a site, a device or a sex, with many samples, and the limit is "
            f"{_MOST_GROUPS:,}. Check `group_key` or `groups`."
        )


def describe(key: GroupKey) -> str:
    """Return a part's name, for a message."""
    return key if isinstance(key, str) else " and ".join(key) or "no group"


def in_order(values: Iterable[GroupKey], order: Sequence[str] | None = None) -> list[GroupKey]:
    """Return the distinct values: those of ``order`` as they stand there, and the rest sorted, 2 before 10.

    Where groups overlap, each group alone comes first, in that order, and then the other combinations.
    """
    found = set(values)
    combinations = {value for value in found if isinstance(value, tuple)}
    names = {value for value in found if isinstance(value, str)}.union(*combinations)
    places = {name: place for place, name in enumerate(order or ())}
    if names & places.keys():
        # A named group that this split lacks keeps its place, so a number means the same in all splits.
        names |= places.keys()

    def rank(name: str) -> Any:
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
        return places.get(name, len(places)), padded, name

    ordered = sorted(names, key=rank)
    if not combinations:
        return [*ordered]
    alone = [(name,) for name in ordered]
    # The last character sorts a combination after those that extend it, and no group at all last.
    others = sorted(combinations.difference(alone), key=lambda names: (*names, "\U0010ffff"))
    return [*alone, *others]
