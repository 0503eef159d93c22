"""What a classifier scored, and what fine-tuning changed."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._core import rates as _rates
from lightning_fax._core.checks import UsageError, format_version
from lightning_fax._core.files import AnyPath, atomic_write
from lightning_fax._core.tables import join_truncated, plain
from lightning_fax._render.page import Page, write
from lightning_fax._render.score_tables import intervals, numbers, printed
from lightning_fax.objectives._base import NO_SAMPLES, TOLERANCE, FloorCheck, Objective, check_groups
from lightning_fax.objectives._tally import Tally

_FORMAT_VERSION = 2
_CONFIDENCE = 0.95
_THIN = 50  # samples a class; below this, the interval of a recall can be wider than 27 points
_OPTIMISTIC = "The result was chosen on this validation data, so its scores are optimistic. Score it on test data."
_GIVEN_UP = 0.1  # a recall below this, and at most half of what it was


class Cell(NamedTuple):
    """One class within one group."""

    group: str
    name: str
    group_index: int
    label: int
    recall: float
    support: int
    interval: list[float]
    thin: bool


@dataclass(frozen=True, eq=False)
class Scores:
    """A classifier's scores on one data set. It prints as a table.

    A recall with no samples, or a precision with no predictions, is NaN.

    Attributes:
        objective: The objective's name.
        value: Its true value.
        violation: How far its constraints are broken, or 0.
        confusion: K by K counts, rows true.
        class_names: The names, where the data has them.
        constraints: For each constrained rate, its ``name``, ``value`` and ``floor``, and whether it is ``met``.
            With ``at_most``, the floor is a ceiling.
        group_names: The groups' names, where the data has groups.
    """

    objective: str
    value: float
    violation: float
    confusion: Tensor = field(repr=False)
    class_names: tuple[str, ...] | None = field(default=None, repr=False)
    constraints: tuple[FloorCheck, ...] = field(default=(), repr=False)
    group_names: tuple[str, ...] | None = field(default=None, repr=False, kw_only=True)
    _cells: Tensor | None = field(default=None, repr=False, kw_only=True)
    _group_values: tuple[float, ...] = field(default=(), repr=False, kw_only=True)

    @property
    def counts(self) -> Tensor:
        """G by K by K counts (group, true, predicted) where the data has groups, and else ``confusion``."""
        return self.confusion if self._cells is None else self._cells

    @property
    def groups(self) -> dict[str, "Scores"]:
        """The scores within each group that has samples, without constraints. An undefined value is NaN."""
        return {
            name: Scores(self.objective, value, 0.0, counts, self.class_names)
            for name, value, counts in zip(self.group_names or (), self._group_values, self.counts, strict=False)
            if counts.any()
        }

    @property
    def support(self) -> Tensor:
        """Each class's number of samples."""
        return self.confusion.sum(1)

    @property
    def accuracy(self) -> float:
        """The share of the samples that were predicted correctly."""
        return int(self.confusion.trace()) / int(self.confusion.sum())

    @property
    def recall(self) -> Tensor:
        """Each class's recall."""
        return self.confusion.diagonal().double() / self.support

    @property
    def precision(self) -> Tensor:
        """Each class's precision."""
        return self.confusion.diagonal().double() / self.confusion.sum(0)

    @property
    def interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each recall."""
        return _rates.wilson(self.recall.nan_to_num(), self.support.double(), _CONFIDENCE)

    @property
    def precision_interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each precision."""
        return _rates.wilson(self.precision.nan_to_num(), self.confusion.sum(0).double(), _CONFIDENCE)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON. NaN becomes None."""
        rates = {name: getattr(self, name).tolist() for name in ("recall", "precision")}
        return {
            **self._stored(),
            "value": _or_none(self.value),
            "confusion": self.confusion.tolist(),
            "constraints": [{**asdict(check), "met": check.met} for check in self.constraints],
            "group_counts": None if self._cells is None else self._cells.tolist(),
            "groups": {name: scores.to_dict() for name, scores in self.groups.items()},
            "cells": [cell._asdict() for cell in self._cell_recalls()],
            **{name: [_or_none(rate) for rate in values] for name, values in rates.items()},
            **{name: getattr(self, name).tolist() for name in ("support", "interval", "precision_interval")},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Scores":
        """Open what ``to_dict`` returned, in this release or an earlier one."""
        format_version("Scores", stored, _FORMAT_VERSION)
        cells = stored.get("group_counts")  # format 1 has no groups
        checks = ({key: value for key, value in check.items() if key != "met"} for check in stored["constraints"])
        return cls(
            stored["objective"],
            _or_nan(stored["value"]),
            stored["violation"],
            torch.as_tensor(stored["confusion"]).cpu(),
            None if stored["class_names"] is None else tuple(stored["class_names"]),
            tuple(FloorCheck(**check) for check in checks),
            group_names=None if cells is None else tuple(stored["group_names"]),
            _cells=None if cells is None else torch.as_tensor(cells).cpu(),
            _group_values=tuple(map(_or_nan, stored.get("group_values", ()))),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scores) and self.to_dict() == other.to_dict()

    def __str__(self) -> str:
        columns = {
            "recall": numbers(self.recall),
            "95% interval": intervals(self.interval),
            "precision": numbers(self.precision),
            "95% interval ": intervals(self.precision_interval),
        }
        return printed(f"{plain(self.objective, 60)}: {self.value:.4f}", self, columns, {"": self})

    def _stored(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "objective": self.objective,
            "value": self.value,
            "violation": self.violation,
            "confusion": self.confusion,
            "class_names": None if self.class_names is None else list(self.class_names),
            "constraints": [asdict(check) for check in self.constraints],
            "group_names": None if self.group_names is None else list(self.group_names),
            "group_counts": self._cells,
            "group_values": [_or_none(value) for value in self._group_values],
        }

    def _name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    def _cell_recalls(self) -> list[Cell]:
        """Return the cells that have samples, group by group."""
        if self._cells is None or self.group_names is None:
            return []
        support = self._cells.sum(2)
        places, hits, sizes = (
            support.nonzero().tolist(),
            self._cells.diagonal(0, 1, 2)[support > 0],
            support[support > 0],
        )
        recall = hits.double() / sizes
        rows = zip(
            places, recall.tolist(), sizes.tolist(), _rates.wilson(recall, sizes, _CONFIDENCE).tolist(), strict=True
        )
        return [
            Cell(self.group_names[g], self._name(k), g, k, rate, n, ends, n < _THIN) for (g, k), rate, n, ends in rows
        ]

    def _thin_support(self) -> str | None:
        thin, cells, messages = int((self.support < _THIN).sum()), self._cell_recalls(), []
        if thin:
            messages.append(
                f"Support is too thin to trust for {thin} of {len(self.support)} classes (under {_THIN} samples, as "
                f"few as {int(self.support.min())})."
            )
        if few := sorted((cell for cell in cells if cell.thin), key=lambda cell: cell.support):
            messages.append(
                f"Support is too thin to steer by for {len(few)} of {len(cells)} cells (under {_THIN} samples): "
                f"{join_truncated([f'{cell.name} in {cell.group} ({cell.support})' for cell in few])}."
            )
        return " ".join([*messages, "Go by the intervals, or add samples."]) if messages else None

    def _unmet(self) -> str | None:
        """Say how near each broken constraint came."""
        if not self.violation:
            return None
        broken = sorted((check for check in self.constraints if not check.met), key=lambda check: check.slack)
        texts = [
            f"{plain(c.name, 70)} is {c._shown()}"
            + f", {'over' if c.at_most else 'under'} {c.floor:.4f}" * (not c.name.endswith(NO_SAMPLES))
            for c in broken
        ]
        return join_truncated(texts) or f"a violation of {self.violation:.4g}"

    def _given_up(self, before: "Scores") -> str | None:
        """Name the classes, or else the cells, that are now hardly ever found and were found twice as often."""
        rows = [(self._name(k), a, b) for k, (a, b) in enumerate(torch.stack([before.recall, self.recall], 1).tolist())]
        earlier = {(cell.group, cell.label): cell.recall for cell in before._cell_recalls()}
        cells = [
            (f"{cell.name} in {cell.group}", earlier.get((cell.group, cell.label), math.nan), cell.recall)
            for cell in self._cell_recalls()
        ]
        for one, many, candidates in (("class", "classes", rows), ("cell", "cells", cells)):
            lost = [row for row in candidates if row[2] < _GIVEN_UP and row[2] <= row[1] / 2 and row[1] > 0]
            if lost:
                lost.sort(key=lambda row: row[2] - row[1])
                texts = [f"{plain(name, 60)} (recall {then:.2f} -> {now:.2f})" for name, then, now in lost]
                return (
                    f"The result gives up {len(lost)} {one if len(lost) == 1 else many}: {join_truncated(texts)}. "
                    "If that is not what you want, add a floor on recall."
                )
        return None


@dataclass(frozen=True)
class Report:
    """A fine-tuning run, on its validation data. It prints as a before-and-after table.

    Attributes:
        start: The scores of round 0, before any step.
        best: The scores of the result, with its offsets. It has the least violation, and then the highest value.
        best_round: The round that it comes from.
        values: Every round's value, without offsets.
        violations: Every round's violation, without offsets.
        offsets: What was added to the head's bias after that round, one number a class, or None.
        notes: What else a reader must know about the result.
        view: The view of the inputs that was scored, such as "swapped", or None for the data as it is.
    """

    start: Scores
    best: Scores
    best_round: int
    values: tuple[float, ...]
    violations: tuple[float, ...]
    offsets: tuple[float, ...] | None = field(default=None, kw_only=True)
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    view: str | None = field(default=None, kw_only=True)

    def save(self, path: AnyPath) -> None:
        """Write a self-contained page to an ``.html`` file, or ``to_dict()`` to a ``.json`` file."""
        if (suffix := Path(path).suffix.lower()) not in (".html", ".json"):
            raise UsageError(f"The suffix gives the format, so {path} must end in .html or .json.")
        with atomic_write(path) as draft:
            if suffix == ".html":
                write(self._as_page(), draft)
            else:
                draft.write_text(json.dumps(self.to_dict(), allow_nan=False), "utf-8")

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""
        scores = {"start": self.start.to_dict(), "best": self.best.to_dict()}
        return {**self._stored(), **scores, "warnings": self._warnings()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Report":
        """Open what ``to_dict`` returned, in this release or an earlier one."""
        format_version("Report", stored, _FORMAT_VERSION)
        start, best = Scores.from_dict(stored["start"]), Scores.from_dict(stored["best"])
        offsets = stored.get("offsets")  # format 1 has no offsets, notes or view
        return cls(
            start,
            best,
            stored["best_round"],
            tuple(stored["values"]),
            tuple(stored["violations"]),
            offsets=None if offsets is None else tuple(offsets),
            notes=tuple(stored.get("notes", ())),
            view=stored.get("view"),
        )

    def __str__(self) -> str:
        title = (
            f"{plain(self.best.objective, 60)}: {self.start.value:.4f} -> {self.best.value:.4f} "
            f"(best round {self.best_round} of {len(self.values) - 1}{', with offsets' if self.offsets else ''})"
            f"{f', on the {self.view} view' if self.view else ''}"
        )
        columns = {
            "recall before": numbers(self.start.recall),
            "after": numbers(self.best.recall),
            "95% interval": intervals(self.best.interval),
            "precision before": numbers(self.start.precision),
            "after ": numbers(self.best.precision),
        }
        lines = [
            printed(title, self.best, columns, {"before": self.start, "after": self.best}),
            *(f"Warning: {message}" for message in self._setbacks()),
            *self.notes,
            _OPTIMISTIC,
        ]
        return "\n".join(lines)

    def _as_page(self) -> Page:
        return Page(
            f"Fine-tuned for {plain(self.best.objective, 60)}",
            self.best.to_dict(),
            f"validation data{f' in its {self.view} view' if self.view else ''}",
            before=self.start.to_dict(),
            warnings=[*self._setbacks(), _OPTIMISTIC],
            thin=self.best._thin_support(),
            notes=self.notes,
            rounds=self._stored(),
        )

    def _warnings(self) -> list[str]:
        """Return all that the user should be warned of at the end of a run."""
        return [*filter(None, [self.best._thin_support()]), *self._setbacks()]

    def _setbacks(self) -> list[str]:
        unmet = self.best._unmet()
        if unmet:
            unmet = (
                f"No round met the constraints; the closest is round {self.best_round}"
                f"{' with offsets' if self.offsets else ''}. Still broken: {unmet}. Relax them, or improve the model."
            )
        return [message for message in (unmet, self.best._given_up(self.start)) if message]

    def _stored(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "start": self.start._stored(),
            "best": self.best._stored(),
            "best_round": self.best_round,
            "values": list(self.values),
            "violations": list(self.violations),
            "offsets": None if self.offsets is None else list(self.offsets),
            "notes": list(self.notes),
            "view": self.view,
            "chosen_on_this_data": True,
        }


def score(objective: Objective, counts: Tensor) -> Scores:
    """Return the scores of K by K counts, or of G by K by K counts (group, true, predicted)."""
    total, names, size = int(counts.sum()), objective._classes.names, counts.shape[-1]
    if total == 0:
        raise UsageError("There is nothing to score: the loader gave no samples.")
    if names is not None and len(names) != size:
        raise UsageError(f"There are {len(names)} class names for {size} classes. Give one for each.")
    group_names = _group_names(objective, len(counts)) if counts.ndim == 3 else None
    check_groups(objective, counts.ndim == 3)
    objective = objective.bind(sample_size=total)
    whole = Tally.of_counts(counts, objective._reads_matrices)
    with torch.no_grad():
        tally = whole if objective.needs_groups else whole.pooled()
        value, violation = (_finite(objective, objective._on_tally(part, tally)) for part in ("__call__", "violation"))
        checks = tuple(objective._floor_checks(tally))
        scores = Scores(objective._title, value, violation if violation >= TOLERANCE else 0.0, counts, names, checks)
        if group_names is None:
            return scores
        values = tuple(_group_value(objective, whole.group(g)) for g in range(len(counts)))
    return replace(scores, confusion=counts.sum(0), group_names=group_names, _cells=counts, _group_values=values)


def score_rows(
    objective: Objective,
    labels: Tensor,
    predicted: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> Scores:
    """Return the scores of a class for each row, or of runs by rows where several seeds predicted the same rows."""
    shape = (num_classes, num_classes) if groups is None else (num_groups, num_classes, num_classes)
    cells = labels if groups is None else groups * num_classes + labels
    return score(
        objective, (cells * num_classes + predicted).flatten().bincount(minlength=math.prod(shape)).view(shape)
    )


def accuracy_of(scores: Scores) -> float:
    return scores.accuracy


def _group_names(objective: Objective, size: int) -> tuple[str, ...]:
    names = objective._classes.group_names or tuple(map(str, range(size)))
    if len(names) != size or len(set(names)) != size:
        raise UsageError(
            f"There are {size} groups, with the names {join_truncated(names)}. Give each a name of its own."
        )
    return names


def _group_value(objective: Objective, group: Tally) -> float:
    if not group.support.any() or not objective._scores_group(group):
        return math.nan
    value = float(objective._on_tally("__call__", group))
    return value if math.isfinite(value) else math.nan


def _finite(objective: Objective, result: Tensor) -> float:
    if not result.isfinite():
        raise UsageError(
            f"The objective ({objective._title}) must give one finite number, not NaN, but gave {result}. Guard its "
            "divisions and logarithms against a class with no samples, no predictions or zero recall."
        )
    return float(result)


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
