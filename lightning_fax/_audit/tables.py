"""The audit of tables: inputs whose last dimension holds the columns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data.fields import Key, Layout

MAX_COLUMNS = 4096  # a wider input without column names is taken for a signal, such as audio
_SCREENED, _MEASURED, _SCREENING_PAIRS = 150, 15, 32
_USUAL_PULL = 0.3
_CATEGORIES = 12  # a column with at most this many values gets a slice for each
_SHOWN = 16


class Table(Inputs):
    tried = "each column, with one-hot columns taken together"
    copy_distance = (
        0.0  # different people's rows may differ in one number only, so a copy must be exact
    )

    def __init__(
        self, layout: Layout, key: Key | None, width: int, names: Sequence[str] | None
    ) -> None:
        super().__init__(layout, key)
        self.names = list(
            names or (f"column {k}{'' if key is None else f' of {key}'}" for k in range(width))
        )
        self.is_named, self._groups = bool(names), [[k] for k in range(width)]

    def accepts(self, batch: Any) -> bool:
        return self.values(batch).shape[-1] == len(self.names)

    def fingerprints(self, batch: Any) -> Tensor:
        """Return a hash of each row, as a vector."""
        seeds = torch.tensor(
            [hash(tuple(row)) for row in self.values(batch).flatten(1).nan_to_num().tolist()]
        )
        return (seeds[:, None] >> torch.arange(64) & 1) - 0.5

    def descriptions(self, batch: Any) -> list[Any]:
        return list(self._rows(batch).cpu())

    def attributes(self, descriptions: list[Any]) -> Iterator[Attribute]:
        for name, column in zip(self.names, torch.stack(descriptions).T, strict=True):
            yield from (
                Attribute(f"{name} is {which}", rows, (name,)) for which, rows in _ranges(column)
            )

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        table = self._rows(swaps.pool).nan_to_num()
        self._groups = one_hot_groups(table)
        if not self.is_named:
            notes.append(
                "The columns are shown by their numbers, from 0, since no column names were given. Name them with "
                "`column_names` (`--column_names` in the command)."
            )
        usual, ties = (
            max(_USUAL_PULL, 1.5 / len(self._groups)),
            _variance_between_classes(table, swaps.predicted),
        )
        parts = [
            Candidate(
                self._part_name(group), focus_config("Hide", columns=group, key=self.key), usual
            )
            for group in sorted(self._groups, key=lambda group: -float(ties[group].sum()))[
                :_SCREENED
            ]
        ]
        if len(self._groups) > _SCREENED:
            notes.append(
                f"Of {len(self._groups):,} columns, the {_SCREENED} most tied to the predictions were tried."
            )
        if len(parts) > _MEASURED:
            pairs = swaps.pairs(_SCREENING_PAIRS, "search")
            parts.sort(key=lambda part: -swaps.pull(part.focus, pairs).value)
        yield from parts[:_MEASURED]

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        row = self._rows(batch)[0]
        groups = (
            [part.config["init_args"]["columns"]]
            if part and part.config
            else self._groups[:_SHOWN]
        )
        lines = []
        for group in groups:
            column = group[int(row[group].argmax())]
            is_set = len(group) > 1 and self.is_named and row[column] > row[group].min()
            lines.append(self.names[column] + ("" if is_set else f" = {_number(row[column])}"))
        return Example(
            caption, text="\n".join(lines + ["…"] * (part is None and len(self._groups) > _SHOWN))
        )

    def _rows(self, batch: Any) -> Tensor:
        """A series of rows, of shape (N, T, columns), is described by its mean row."""
        values = self.values(batch).float()
        return values.flatten(1, -2).mean(1) if values.ndim > 2 else values.clone()

    def _part_name(self, group: list[int]) -> str:
        names = [self.names[k] for k in group]
        if len(group) == 1:
            return f"the column {names[0]}" if self.is_named else names[0]
        stem = re.sub(r"[ _=:.-][^ _=:.-]*$", "", _common_start(names)) if self.is_named else ""
        return (
            f"the one-hot columns of {stem}"
            if stem
            else f"the one-hot columns from {names[0]} to {names[-1]}"
        )


def one_hot_groups(table: Tensor) -> list[list[int]]:
    """Group neighbouring two-valued columns of which no row has two set. Every other column stands alone."""
    low, high = table.aminmax(dim=0)
    is_set, two_valued = table > low, ((table == low) | (table == high)).all(0)
    groups: list[list[int]] = []
    covered = None  # the rows that the open group has a column set in
    for column in range(table.shape[1]):
        if covered is not None and two_valued[column] and not (covered & is_set[:, column]).any():
            groups[-1].append(column)
            covered = covered | is_set[:, column]
        else:
            groups.append([column])
            covered = is_set[:, column] if two_valued[column] else None
    # Rare flags, such as those of a bag of words, exclude each other by chance. One-hot columns cover most rows.
    return [
        part
        for group in groups
        for part in (
            [group] if is_set[:, group].any(1).float().mean() > 0.25 else [[k] for k in group]
        )
    ]


def _ranges(column: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the values and the ranges of a column that are tried as slices, each with its rows."""
    known = column[~column.isnan()]
    if len(known) < len(column):
        yield "missing", column.isnan()
    if len(values := known.unique()) <= _CATEGORIES:
        yield from ((_number(value), column == value) for value in values)
    if len(values) > 3:
        levels = known.quantile(
            torch.tensor([0.1, 0.25, 0.5, 0.75, 0.9]), interpolation="lower"
        ).unique()
        for level in levels:
            yield f"at most {_number(level)}", column <= level
            yield f"above {_number(level)}", column > level
        for low, high in itertools.pairwise(levels):
            yield (
                f"above {_number(low)} and at most {_number(high)}",
                (column > low) & (column <= high),
            )


def _number(value: Tensor) -> str:
    return f"{float(value):,.0f}" if abs(value) >= 1000 else f"{float(value):.4g}"


def _common_start(names: Sequence[str]) -> str:
    letters = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*names, strict=False))
    return "".join(each[0] for each in letters)


def _variance_between_classes(table: Tensor, predicted: Tensor) -> Tensor:
    centred = table - table.mean(0)
    sums = table.new_zeros(int(predicted.max()) + 1, table.shape[1]).index_add_(
        0, predicted, centred
    )
    return (sums.square() / predicted.bincount().clamp_min(1)[:, None]).sum(
        0
    ) / centred.square().sum(0).add(1e-12)
