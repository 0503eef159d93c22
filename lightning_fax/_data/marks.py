"""Recognising rows that occur in two splits, without taking the repeats of a table with few values for copies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.sketches import digests, sketch

_CHUNK = 4096  # rows of features that are hashed at a time
_MOST_REPEATS = 20  # on average; with more, the data has few distinct rows by its nature
_CONFLICTS = 0.05  # the share of repeated rows with several labels, from which they are no copies
_LEAST_KINDS = 10  # of distinct rows, from which two sets are not equal by chance
_STANDARD_ERRORS = 4.0


def _none() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Marks:
    """Hashes by which some rows are known again. Each field has one for every row, or is empty, and 0 is unknown.

    Attributes:
        contents: The rows' inputs, or their features.
        distinctive: Those of ``contents`` that would not occur twice by chance.
        places: The data set object that holds the row, with its index there.
        files: The row's file.
        units: The row's patient, user or day.
    """

    contents: Tensor = field(default_factory=_none)
    distinctive: Tensor = field(default_factory=_none)
    places: Tensor = field(default_factory=_none)
    files: Tensor = field(default_factory=_none)
    units: Tensor = field(default_factory=_none)

    @classmethod
    def of(cls, sketches: Tensor | None, labels: Tensor | None = None) -> "Marks":
        """Return the marks of rows with these sketches."""
        if sketches is None or len(sketches) == 0:
            return cls()
        contents = digests(sketches)
        return cls(contents, _distinctive(contents, sketches, labels))

    @classmethod
    def of_table(cls, values: Tensor, labels: Tensor) -> "Marks":
        """Return the marks of rows with these features."""
        sketches = [sketch(chunk) for chunk in values.split(_CHUNK)]
        found = [part for part in sketches if part is not None]
        return cls.of(torch.cat(found) if found else None, labels)

    def with_units(self, units: Tensor | None) -> "Marks":
        return self if units is None else replace(self, units=units)

    def copies_among(self, rows: "Marks", size: int) -> Tensor:
        """Return a mask of the ``size`` other rows that are these rows again."""
        copies = _among(rows.contents, self.distinctive, size)
        copies |= _among(rows.places, self.places, size)
        copies |= _among(rows.files, self.files, size)
        equal = self.equal_among(rows, size)
        if not (equal & ~copies).any():
            return copies
        is_varied = len(self.contents.unique()) >= _LEAST_KINDS
        if (is_varied and self.are_same(rows)) or self._exceeds_chance(equal[~copies]):
            return copies | equal
        return copies

    def equal_among(self, rows: "Marks", size: int) -> Tensor:
        """Return a mask of the ``size`` other rows that have the contents of one of these, also by chance."""
        return _among(rows.contents, self.contents, size)

    def units_among(self, rows: "Marks", size: int) -> Tensor:
        """Return a mask of the ``size`` other rows that belong together with one of these."""
        return _among(rows.units, self.units, size)

    def are_same(self, rows: "Marks") -> bool:
        """Return whether the other rows have just these contents, in some order."""
        own = self.contents
        return len(own) > 0 and torch.equal(own.sort().values, rows.contents.sort().values)

    def to_dict(self) -> dict[str, Tensor]:
        """Return what may be stored. Places hold in one process only, and a patient's number could be guessed."""
        return {"contents": self.contents, "distinctive": self.distinctive, "files": self.files}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Marks":
        return cls(**{name: values.cpu() for name, values in stored.items()})

    def _exceeds_chance(self, equal: Tensor) -> bool:
        """Return whether other rows equal one of these far more often than these equal each other.

        A new row from the same source has a twin here about as often as one of these has (Good and Turing).
        """
        common = self.contents[~torch.isin(self.contents, self.distinctive)]
        _, counts = common.unique(return_counts=True)
        expected = int(counts[counts > 1].sum()) / len(common)
        found = float(equal.double().mean())
        pooled = (expected * len(common) + found * len(equal)) / (len(common) + len(equal))
        # Twins come in pairs, which doubles the variance of the expected share.
        error = math.sqrt(pooled * (1 - pooled) * (2 / len(common) + 1 / len(equal)))
        return found > expected + _STANDARD_ERRORS * error


def _among(hashes: Tensor, known: Tensor, size: int) -> Tensor:
    if len(hashes) != size:
        return torch.zeros(size, dtype=torch.bool)
    return torch.isin(hashes, known) & (hashes != 0)


def _distinctive(contents: Tensor, sketches: Tensor, labels: Tensor | None) -> Tensor:
    """Return the contents that have a part which no other row has, as a photo or a measurement does.

    A row of a table of categories only combines values that other rows have too, so it may well occur again.
    """
    kinds, kind_of, counts = contents.unique(return_inverse=True, return_counts=True)
    if len(contents) >= _MOST_REPEATS * len(kinds):
        return _none()
    first = torch.empty_like(kinds).scatter_(0, kind_of, torch.arange(len(contents)))
    has_conflict = torch.zeros(len(kinds), dtype=torch.bool)
    if labels is not None:
        differs = (labels != labels[first][kind_of]).reshape(len(labels), -1).any(1)
        has_conflict[kind_of[differs]] = True
        # Copies share their label, and different people with the same answers often do not.
        if has_conflict.sum() >= max(3, _CONFLICTS * int((counts > 1).sum())):
            return _none()

    parts = sketches[first]
    has_own_part = torch.zeros(len(kinds), dtype=torch.bool)
    for column in parts.T:
        _, places, holders = column.unique(return_inverse=True, return_counts=True)
        has_own_part |= (holders[places] == 1) & (column != 0)
    is_rich = parts.count_nonzero(1) > 1  # a lone category is its own part
    return kinds[has_own_part & is_rich]
