"""The tables of a ``Scores``, which the console and the page share: classes, groups, cells and requirements."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from lightning_fax._render import verdict
from lightning_fax._render.charts import Dot
from lightning_fax._render.table import Column, Entry, Table, number
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import short_names
from lightning_fax.objectives._checks import FloorCheck

_VERDICT_STYLES = {
    "missed": "state bad",
    "not confirmed": "state doubt",
    "holds": "state good",
    "met": "state",
}
_TITLES = {"macro_f1": "macro F1", "micro_f1": "micro F1"}

Row = TypeVar("Row")


@dataclass(frozen=True)
class Room:
    """How much of a table the console or a page can show.

    Attributes:
        rows: The most rows. If there are more, the lowest scores are shown.
        width: The most characters of a name.
        lowest_first: Whether to sort the rows by their score even if all of them fit.
    """

    rows: int
    width: int
    lowest_first: bool = False

    def select(self, rows: Sequence[Row], score: Callable[[Row], float]) -> list[Row]:
        """Return the rows to show, in their order. An undefined score sorts last."""
        if len(rows) <= self.rows and not self.lowest_first:
            return list(rows)
        ranked = sorted(rows, key=lambda row: math.inf if math.isnan(score(row)) else score(row))
        return ranked[: self.rows]

    def notes(self, which: str, total: int, plural: str) -> list[str]:
        """Return a sentence on the rows that were selected, unless all of them fit."""
        if total <= self.rows:
            return []
        return [f"These are the {self.rows} {which} of {total:,} {plural}."]


def class_names(scores: Scores) -> Sequence[str]:
    """Return the name of each class, or "class 0", "class 1" and so on."""
    return scores.class_names or [f"class {k}" for k in range(len(scores.confusion))]


def worst_class(scores: Scores) -> int:
    """Return the class with the lowest recall, of those that have samples."""
    return int(scores.recall.nan_to_num(2).argmin())


def overall(scores: Scores) -> dict[str, float]:
    """Return the figures that sum up all classes or labels, by their titles."""
    means = {_TITLES[key]: value for key, value in scores.details.label_means.items()}
    return means or {"accuracy": scores.accuracy}


def verdict_entry(word: str, remark: str | None = None) -> Entry:
    """Return a requirement's verdict, which a page shows as a coloured badge."""
    return Entry(word, _VERDICT_STYLES[word], remark)


def class_table(
    scores: Scores, before: Scores | None, room: Room, interval: Sequence[float] | None = None
) -> Table:
    """Return each class's recall and precision, beside those of ``before`` if it is given.

    ``interval`` is that of the objective. A rate that is the objective shows it, so as not to have two.
    """
    task = scores.details.task
    recall = scores.recall.tolist()
    shown = room.select(range(len(recall)), recall.__getitem__)
    names = short_names(class_names(scores), room.width)
    old_recall = before.recall[shown].tolist() if before else None
    old_precision = before.precision[shown].tolist() if before else None
    columns: list[Column] = [(task.noun, [names[k] for k in shown])]

    def intervals(rate: str, own: Tensor) -> list[Sequence[float]]:
        titles = (f"{rate} of {class_names(scores)[k]}" for k in shown)
        return [
            interval if interval and title == scores.objective else ends
            for title, ends in zip(titles, own[shown].tolist(), strict=True)
        ]

    columns += _rate_columns(
        "recall", scores.recall[shown].tolist(), intervals("recall", scores.interval), old_recall
    )
    columns += _rate_columns(
        "precision",
        scores.precision[shown].tolist(),
        intervals("precision", scores.precision_interval),
        old_precision,
        drawn=False,
    )
    if scores.details.label_means:  # these are means of F1, so each label's is shown too
        columns.append(("F1", [number(value) for value in scores.f1[shown].tolist()]))
    samples = scores.support[shown]
    columns.append(("samples", [f"{count:,}" for count in samples.tolist()]))
    return Table.of_columns(columns, room.notes("lowest recalls", len(recall), task.plural))


def group_table(scores: Scores, before: Scores | None, room: Room) -> Table:
    """Return the scores within each group."""
    groups = scores.groups
    shown = room.select(list(groups), lambda name: groups[name].value)
    all_names = scores.group_names or ()
    names = dict(zip(all_names, short_names(all_names, room.width), strict=True))
    columns: list[Column] = [("group", [names[name] for name in shown])]
    if before and before.group_names == scores.group_names:
        earlier = {name: group.value for name, group in before.groups.items()}
        columns.append(
            _before("objective before", [earlier.get(name, math.nan) for name in shown])
        )
    columns += overview_columns([groups[name] for name in shown])
    return Table.of_columns(columns, room.notes("lowest", len(groups), "groups"))


def overview_columns(rows: Sequence[Scores], with_intervals: bool = True) -> list[Column]:
    """Return the columns that sum up each of several scores, such as those of groups or of views."""
    names = short_names(class_names(rows[0]), 24)
    lowest = [f"{names[worst_class(row)]} ({number(row.details.min_recall)})" for row in rows]
    columns: list[Column] = [
        ("objective", [number(row.value) for row in rows]),
        ("lowest recall", lowest),
    ]
    if rows[0].details.label_means or not with_intervals:
        for title in overall(rows[0]):
            columns.append((title, [number(overall(row)[title]) for row in rows]))
    else:
        intervals = [row.details.accuracy_interval for row in rows]
        columns += _rate_columns("accuracy", [row.accuracy for row in rows], intervals)
    return [*columns, ("samples", [sample_count(row) for row in rows])]


def cell_table(scores: Scores, before: Scores | None, room: Room) -> Table:
    """Return each class's recall within each group."""
    cells = sorted(scores.details.cells(), key=lambda cell: cell.label)
    shown = room.select(cells, lambda cell: cell.recall)
    width = room.width * 4 // 5  # two names share the column
    classes = short_names(class_names(scores), width)
    groups = short_names(scores.group_names or (), width)
    names = [f"{classes[cell.label]} in {groups[cell.group_index]}" for cell in shown]
    columns: list[Column] = [(f"{scores.details.task.noun} in group", names)]

    earlier = None
    if before and before.group_names == scores.group_names:
        old = {(cell.group, cell.label): cell.recall for cell in before.details.cells()}
        earlier = [old.get((cell.group, cell.label), math.nan) for cell in shown]
    recalls = [cell.recall for cell in shown]
    columns += _rate_columns("recall", recalls, [cell.interval for cell in shown], earlier)

    samples = [
        Entry(f"{cell.support:,}", remark="(too few)" if cell.thin else None) for cell in shown
    ]
    columns.append(("samples", samples))
    return Table.of_columns(columns, room.notes("lowest recalls", len(cells), "cells"))


def requirement_table(
    scores: Scores, before: Scores | None, room: Room, test: Scores | None = None
) -> Table:
    """Return the requirements with their verdicts, the worst first, beside their values on ``test``."""
    pairs = verdict.with_test_checks(scores, test)[: room.rows]
    shown = [check for check, _ in pairs]
    subjects = [verdict.subject_of(check) for check in shown]
    distinct = list(dict.fromkeys(subjects))
    names = dict(zip(distinct, short_names(distinct, room.width + 20), strict=True))
    columns: list[Column] = [
        ("requirement", [names[subject] for subject in subjects]),
        ("verdict", [verdict_entry(verdict.verdict_word(check)) for check in shown]),
        ("level", [verdict.level_of(check) for check in shown]),
    ]
    if before and before.constraints:
        earlier = verdict.counterparts(shown, before)
        values = [Entry(verdict.value_of(old) if old else "-", "aside") for old in earlier]
        columns.append(("before", values))
    columns += [
        ("value" if test is None else "validation", [verdict.value_of(check) for check in shown]),
        ("confidence bound", [_bound(check) for check in shown]),
    ]
    if any(check.is_unconfirmed for check in shown):
        columns.append(("rows to confirm", [_rows_needed(check) for check in shown]))
    if test is not None:
        columns.append(("test", [_on_test(tested) for _, tested in pairs]))
    notes = room.notes("worst", len(scores.constraints), "requirements")
    return Table.of_columns(columns, notes)


def sample_count(scores: Scores) -> str:
    """Return the number of samples. Where some labels are unknown, the counts give only a lower bound."""
    count = f"{scores.details.rows // scores.details.runs:,}"
    return count if scores.details.all_known else f"at least {count}"


def _bound(check: FloorCheck) -> str:
    if check.bound is None or check.on_test_data:
        return "-"
    return f"{verdict.beside_level(check.bound, check)} ({verdict.confidence_of(check)})"


def _rows_needed(check: FloorCheck) -> str:
    if not check.is_unconfirmed or check.bound is None:
        return "-"
    return f"about {check.rows_needed:,}" if check.rows_needed else "too many"


def _on_test(check: FloorCheck | None) -> Entry:
    if check is None:
        return Entry("-")
    word = verdict.verdict_word(check)
    return Entry(f"{word}: {verdict.value_of(check)}", _VERDICT_STYLES[word])


def _before(title: str, values: Iterable[float]) -> Column:
    return title, [Entry(number(value), "aside") for value in values]


def _interval(ends: Sequence[float] | None, dot: Dot | None = None) -> Entry:
    text = f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else "-"
    return Entry(text, "aside", dot=dot)


def _rate_columns(
    title: str,
    rates: Sequence[float],
    intervals: Sequence[Sequence[float]],
    earlier: Sequence[float] | None = None,
    drawn: bool = True,
) -> list[Column]:
    """Return the columns of a rate: its ``earlier`` values if there are any, its values, and their intervals."""
    entries = []
    for row, (rate, ends) in enumerate(zip(rates, intervals, strict=True)):
        dot = Dot(rate, ends, earlier[row] if earlier else math.nan)
        # An undefined rate has no interval.
        entries.append(_interval(None if math.isnan(rate) else ends, dot if drawn else None))
    columns: list[Column] = [(title, [number(rate) for rate in rates]), ("95% interval", entries)]
    return [_before(f"{title} before", earlier), *columns] if earlier else columns
