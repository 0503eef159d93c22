"""What a classifier scored, and what fine-tuning changed."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.design_effects import largest_effects, observed_effects
from lightning_fax._data.label_counts import count_labels
from lightning_fax._data.tally import Tally
from lightning_fax._render.page import Page, write
from lightning_fax._render.score_tables import intervals, numbers, printed
from lightning_fax._util import rates as _rates
from lightning_fax._util.checks import UsageError, format_version
from lightning_fax._util.files import AnyPath, atomic_write
from lightning_fax._util.text import join_truncated, plain
from lightning_fax.objectives._base import Objective, check_groups
from lightning_fax.objectives._bounds import ValueBound
from lightning_fax.objectives._checks import TOLERANCE, FloorCheck
from lightning_fax.objectives._multilabel import check_multilabel
from lightning_fax.objectives._variants import constraints_of

_FORMAT_VERSION = 3
_CONFIDENCE = 0.95
_THIN = 50  # independent samples of a class; below this, the interval of a recall can be wider than 27 points
_OPTIMISTIC = "The result was chosen on this validation data, so its scores are optimistic. Score it on test data."
_LISTED = 4  # unmet constraints in one message
_FEWEST_IN_CELL = 10  # samples; in a smaller cell, one or two mistakes look like giving it up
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

    A recall with no samples, or a precision with no predictions, is NaN. The intervals allow for rows that belong
    together, where ``keep_together`` was given.

    Attributes:
        objective: The objective's name.
        value: The objective's value.
        violation: The sum of the amounts by which its constraints are not met, or 0.
        confusion: K by K counts, with a row for each true class and a column for each predicted one. With several
            labels a sample, it is K by 2 by 2: such a table for each label, whose second class is "has the label".
        class_names: The classes' names, where the data has them.
        constraints: A check for each constrained value. It has a ``subject``, the ``observed`` value, its confidence
            ``bound``, the required ``floor`` (a ceiling if ``at_most``), and a ``verdict``: "holds", "not confirmed"
            or "missed". ``met`` says whether the constraint is satisfied as written, with its ``confidence`` if it
            has one. ``rows_needed`` says about how much data would confirm it.
        group_names: The groups' names, where the data has groups.

    Examples:
        >>> from lightning_fax import evaluate_logits
        >>> scores = evaluate_logits([-2.0, -1.0, -1.0, 3.0], [0, 0, 1, 1])
        >>> scores.value, scores.accuracy, scores.recall.tolist()
        (0.75, 0.75, [1.0, 0.5])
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
    # How many of the counted predictions are worth one sample: (recall, precision) by (all rows, each group) by K.
    _design_effects: Tensor | None = field(default=None, repr=False, kw_only=True)
    _runs: int = field(
        default=1, repr=False, kw_only=True
    )  # the number of seeds whose predictions are counted
    _combinations: tuple[tuple[str, ...], Tensor] | None = field(
        default=None, repr=False, kw_only=True
    )

    @property
    def counts(self) -> Tensor:
        """G by K by K counts (group, true, predicted) where the data has groups, and else ``confusion``.

        Where groups overlap, a row is counted in each of its groups.
        """
        return self.confusion if self._cells is None else self._cells

    @property
    def groups(self) -> dict[str, "Scores"]:
        """The scores within each group that has samples, without constraints. An undefined value is NaN."""
        return {
            name: Scores(
                self.objective,
                self._group_values[g],
                0.0,
                self.counts[g],
                self.class_names,
                _design_effects=None
                if self._design_effects is None
                else self._design_effects[:, g + 1, None],
                _runs=self._runs,
            )
            for g, name in enumerate(self.group_names or ())
            if self.counts[g].any()
        }

    @property
    def multilabel(self) -> bool:
        """Whether a sample has several labels. Each label then stands in the place of a class."""
        return self.confusion.ndim == 3

    @property
    def support(self) -> Tensor:
        """Each class's number of samples."""
        return self._whole.support[0]

    @property
    def accuracy(self) -> float:
        """The share of the samples that were predicted correctly, or with several labels a sample, of the labels."""
        if self.multilabel:
            return int(self.confusion.diagonal(0, 1, 2).sum()) / int(self.confusion.sum())
        return int(self.confusion.trace()) / int(self.confusion.sum())

    @property
    def recall(self) -> Tensor:
        """Each class's recall."""
        return self._whole.hits[0].double() / self.support

    @property
    def precision(self) -> Tensor:
        """Each class's precision."""
        return self._whole.hits[0].double() / self._whole.predicted[0]

    @property
    def f1(self) -> Tensor:
        """Each class's F1 score. It is NaN for a class that neither occurs nor is predicted."""
        return 2 * self._whole.hits[0].double() / (self.support + self._whole.predicted[0])

    @property
    def interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each recall."""
        return _rates.wilson(self.recall.nan_to_num(), self._samples, _CONFIDENCE)

    @property
    def precision_interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each precision."""
        return _rates.wilson(
            self.precision.nan_to_num(),
            self._whole.predicted[0] / self._effects[1, 0],
            _CONFIDENCE,
        )

    @property
    def _whole(self) -> Tally:
        """The counts of all samples, as one group."""
        return Tally.of_labels(self.confusion) if self.multilabel else Tally.of(self.confusion)

    @property
    def _by_group(self) -> Tally:
        return Tally.of_labels(self.counts) if self.multilabel else Tally.of(self.counts)

    @property
    def _label_means(self) -> dict[str, float]:
        """The figures that sum up several labels a sample, where accuracy says little."""
        whole = self._whole
        micro = 2 * int(whole.hits.sum()) / max(int((whole.support + whole.predicted).sum()), 1)
        return {"macro_f1": float(self.f1.nanmean().nan_to_num()), "micro_f1": micro}

    @property
    def _effects(self) -> Tensor:
        shape = (2, 1 + len(self.group_names or ()), len(self.confusion))
        return (
            torch.ones((), dtype=torch.float64).expand(shape)
            if self._design_effects is None
            else self._design_effects
        )

    @property
    def _samples(self) -> Tensor:
        """How many independent samples each class's rows count as."""
        return self.support / self._effects[0, 0]

    @property
    def _disjoint_names(self) -> tuple[str, ...] | None:
        """The names of the groups that were counted: the combinations, where the user's groups overlap."""
        return self._combinations[0] if self._combinations else self.group_names

    @property
    def _disjoint_counts(self) -> Tensor:
        """The counts that ``score`` was given, in which every row stands once."""
        return self._combinations[1] if self._combinations else self.counts

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON. NaN becomes None."""
        rates = {
            name: getattr(self, name).tolist()
            for name in ("recall", "precision", "f1")[: 2 + self.multilabel]
        }
        derived = ("met", "subject", "bound", "verdict")
        stored = {
            key: value.tolist() if isinstance(value, Tensor) else value
            for key, value in self._stored().items()
        }
        return {
            **stored,
            "value": _or_none(self.value),
            "accuracy": self.accuracy,
            **({"multilabel": True, **self._label_means} if self.multilabel else {}),
            "constraints": [
                {**plain_check, **{name: getattr(check, name) for name in derived}}
                for plain_check, check in zip(stored["constraints"], self.constraints, strict=True)
            ],
            "groups": {name: scores.to_dict() for name, scores in self.groups.items()},
            "cells": [cell._asdict() for cell in self._cell_recalls()],
            **{name: [_or_none(rate) for rate in values] for name, values in rates.items()},
            **{
                name: getattr(self, name).tolist()
                for name in ("support", "interval", "precision_interval")
            },
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Scores":
        """Open what ``to_dict`` returned, in this release or an earlier one.

        Raises:
            ValueError: If a later release wrote it.
        """
        format_version("Scores", stored, _FORMAT_VERSION)
        cells = stored.get("group_counts")  # format 1 has no groups
        effects, combinations = (
            stored.get("design_effects"),
            stored.get("combination_names"),
        )  # nor has format 2 these
        keys = {entry.name for entry in fields(FloorCheck)}
        checks = (
            {key: value for key, value in check.items() if key in keys}
            for check in stored["constraints"]
        )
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
            _design_effects=None
            if effects is None
            else torch.as_tensor(effects, dtype=torch.float64).cpu(),
            _runs=stored.get("runs", 1),
            _combinations=combinations
            and (tuple(combinations), torch.as_tensor(stored["combination_counts"]).cpu()),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scores) and self.to_dict() == other.to_dict()

    def __str__(self) -> str:
        columns = {
            "recall": numbers(self.recall),
            "95% interval": intervals(self.interval),
            "precision": numbers(self.precision),
            "95% interval ": intervals(self.precision_interval),
            **({"F1": numbers(self.f1)} if self.multilabel else {}),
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
            "constraints": [
                {**asdict(check), "interval": check.interval and list(check.interval)}
                for check in self.constraints
            ],
            "group_names": None if self.group_names is None else list(self.group_names),
            "group_counts": self._cells,
            "group_values": [_or_none(value) for value in self._group_values],
            "design_effects": self._design_effects,
            "runs": self._runs,
            "combination_names": self._combinations and list(self._combinations[0]),
            "combination_counts": self._combinations and self._combinations[1],
        }

    def _as_test_data(self) -> "Scores":
        """Return these scores with each requirement judged by its observed value. Its margin was for the tuning."""
        checks = tuple(check._as_test_data() for check in self.constraints)
        before, after = (
            sum(max(-check.slack, 0) for check in part) for part in (self.constraints, checks)
        )
        violation = self.violation - before + after
        return replace(
            self, violation=violation if violation >= TOLERANCE else 0.0, constraints=checks
        )

    def _name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    def _cell_recalls(self) -> list[Cell]:
        """Return the cells that have samples, group by group."""
        if self._cells is None or self.group_names is None:
            return []
        hits, support, *_ = self._by_group
        present = support > 0
        recall = hits[present].double() / support[present]
        samples = (support / self._effects[0, 1:])[present]
        columns = (
            present.nonzero(),
            recall,
            support[present] // self._runs,
            _rates.wilson(recall, samples, _CONFIDENCE),
            samples < _THIN,
        )
        return [
            Cell(self.group_names[g], self._name(k), g, k, *rest)
            for (g, k), *rest in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _thin_support(self, split: str | None = None) -> str | None:
        """Name the classes and the cells that have too few samples for their recall to be trusted."""
        rows, samples, cells, sentences = (
            self.support // self._runs,
            self._samples,
            self._cell_recalls(),
            [],
        )
        kind = "labels" if self.multilabel else "classes"
        if thin := sorted(
            (samples < _THIN).nonzero()[:, 0].tolist(), key=lambda k: float(samples[k])
        ):
            names = [f"{self._name(k)} ({int(rows[k])})" for k in thin]
            sentences.append(f"for {len(thin)} of {len(rows)} {kind}: {join_truncated(names)}")
        if few := sorted((cell for cell in cells if cell.thin), key=lambda cell: cell.support):
            names = [f"{cell.name} in {cell.group} ({cell.support})" for cell in few]
            sentences.append(
                f"for {len(few)} of {len(cells)} {kind} within groups: {join_truncated(names)}"
            )
        if not sentences:
            return None
        ends = [*self.interval[thin][rows[thin] > 0].tolist(), *(cell.interval for cell in few)]
        widest = max((high - low for low, high in ends), default=0)
        together = (
            " (rows that belong together count for less)"
            if (self._effects > self._runs).any()
            else ""
        )
        return (
            f"Few {f'{split} ' if split else ''}samples, under {_THIN}{together}, {'. Also '.join(sentences)}. "
            + f"Their recalls are uncertain, with 95% intervals up to {100 * widest:.0f} points wide. "
            * (widest > 0)
            + "Go by the intervals, or add samples."
        )

    def _unmet(self) -> str | None:
        """Say how near each constraint came that is not met as it was written."""
        if not self.violation:
            return None
        unmet = sorted(
            (check for check in self.constraints if not check.met), key=lambda check: check.slack
        )
        more = f"; and {len(unmet) - _LISTED} more" if len(unmet) > _LISTED else ""
        return (
            "; ".join(check._sentence(4) for check in unmet[:_LISTED]) + more
            or f"the objective's violation is {self.violation:.4g}"
        )

    def _given_up(self, before: "Scores", split: str | None = None) -> str | None:
        """Name the classes, or else the cells, that are now hardly ever found and were found twice as often."""
        rows = [
            (self._name(k), a, b)
            for k, (a, b) in enumerate(torch.stack([before.recall, self.recall], 1).tolist())
        ]
        earlier = {(cell.group, cell.label): cell.recall for cell in before._cell_recalls()}
        cells = [
            (
                f"{cell.name} in {cell.group}",
                earlier.get((cell.group, cell.label), math.nan),
                cell.recall,
            )
            for cell in self._cell_recalls()
            if cell.support >= _FEWEST_IN_CELL
        ]
        for candidates in (rows, cells):
            lost = [
                row
                for row in candidates
                if row[2] < _GIVEN_UP and row[2] <= row[1] / 2 and row[1] > 0
            ]
            if lost:
                lost.sort(key=lambda row: row[2] - row[1])
                texts = [
                    f"{plain(name, 60)} falls from {then:.0%} to {now:.0%}"
                    for name, then, now in lost
                ]
                return (
                    f"{f'On {split} data, recall' if split else 'Recall'} of {join_truncated(texts)}. If that is not "
                    "what you want, add a requirement on recall."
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

    Examples:
        >>> from lightning_fax import evaluate_logits
        >>> start, best = (evaluate_logits(logits, [0, 1]) for logits in ([-2.0, -1.0], [-1.0, 2.0]))
        >>> report = Report(start, best, best_round=1, values=(0.5, 1.0), violations=(0.0, 0.0))
        >>> Report.from_dict(report.to_dict()).best.value
        1.0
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
        """Write a self-contained page to an ``.html`` file, or ``to_dict()`` to a ``.json`` file.

        Raises:
            ValueError: If the path has another suffix.
        """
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
            thin=self.best._thin_support("validation"),
            notes=self.notes,
            rounds=self._stored(),
        )

    def _warnings(self) -> list[str]:
        """Return all that the user should be warned of at the end of a run."""
        return [*filter(None, [self.best._thin_support("validation")]), *self._setbacks()]

    def _setbacks(self) -> list[str]:
        unmet = self.best._unmet()
        if unmet:
            unmet = (
                f"No round met the constraints; the closest is round {self.best_round}"
                f"{' with offsets' if self.offsets else ''}. On validation data, {unmet}. "
                "Relax the constraints, or improve the model."
            )
        return [
            message
            for message in (unmet, self.best._given_up(self.start, "validation"))
            if message
        ]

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


def score(
    objective: Objective, counts: Tensor, *, runs: int = 1, multilabel: bool = False
) -> Scores:
    """Return the scores of K by K counts, or of G by K by K counts (group, true, predicted).

    ``runs`` is the number of seeds whose predictions of the same rows are added up in ``counts``. With
    ``multilabel``, K by 2 by 2 stands in the place of K by K.
    """
    counted, has_groups = (
        Tally.of_labels(counts) if multilabel else Tally.of(counts),
        counts.ndim == 3 + multilabel,
    )
    total, names, size = int(counted.pooled().sizes), objective._classes.names, counted.size
    if total == 0:
        raise UsageError("There is nothing to score: the loader gave no samples.")
    if names is not None and len(names) != size:
        raise UsageError(
            f"There are {len(names)} class names for {size} classes. Give one for each."
        )
    group_names = _group_names(objective, len(counts)) if has_groups else None
    check_groups(objective, has_groups)
    if multilabel:
        check_multilabel(objective)
        if not counts[..., 0, :].any():
            raise UsageError(
                "No label is ever 0. Write 0 where a sample lacks a label, since -1 and NaN mean unknown."
            )
    objective = objective.bind(sample_size=max(total // runs, 1))
    bounds_values = any(
        isinstance(constraint, ValueBound) for constraint in constraints_of(objective)
    )
    whole = Tally.of_counts(counts, objective._reads_matrices or bounds_values, multilabel)
    with torch.no_grad():
        tally = whole if objective.needs_groups else whole.pooled()
        value, violation = (
            _finite(objective, objective._on_tally(part, tally))
            for part in ("__call__", "violation")
        )
        checks = tuple(objective._floor_checks(tally))
        scores = Scores(
            objective._title,
            value,
            violation if violation >= TOLERANCE else 0.0,
            counts,
            names,
            checks,
        )
        if group_names is not None:
            scores = _with_groups(scores, objective, whole, group_names)
    return (
        scores
        if runs == 1
        else replace(scores, _design_effects=scores._effects * runs, _runs=runs)
    )


def score_rows(
    objective: Objective,
    labels: Tensor,
    predicted: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
    test: bool = False,
) -> Scores:
    """Return the scores of a class for each row, or of runs by rows where several seeds predicted the same rows.

    A row whose class is -1 does not count. ``units`` gives each row's patient, user or day as an integer. With
    ``test``, requirements are judged by their observed values, and what the objective knows of other rows is dropped.
    """
    runs, shape, overlap = (
        as_runs(predicted, labels),
        (num_groups, num_classes),
        objective._classes.overlap,
    )
    if not (counted := ((runs[..., 0] if labels.ndim == 2 else runs) >= 0).any(0)).all():
        labels, runs = labels[counted], runs[:, counted]
        groups, units = (None if column is None else column[counted] for column in (groups, units))
    if len(labels) and (test or not objective._classes.picked):
        effects = None if units is None else largest_effects(labels, units, groups, shape, overlap)
        objective = objective._knowing(design_effects=effects, picked=False)
    counts = count_rows(labels, runs, num_classes, groups, num_groups)
    scores = score(objective, counts, runs=len(runs), multilabel=labels.ndim == 2)
    if units is not None:
        by_run = [
            observed_effects(labels, run.clamp_min(0), units, groups, shape, overlap)
            for run in runs
        ]
        scores = replace(scores, _design_effects=torch.stack(by_run).sum(0))
    return scores._as_test_data() if test else scores


def as_runs(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return the predictions with a first dimension for the runs, also where there is only one."""
    return predicted if predicted.ndim > labels.ndim else predicted[None]


def count_rows(
    labels: Tensor, runs: Tensor, num_classes: int, groups: Tensor | None, num_groups: int
) -> Tensor:
    """Return the K by K or G by K by K counts of all runs together, without the predictions of -1."""
    if labels.ndim == 2:
        return torch.stack([count_labels(labels, run, groups, num_groups) for run in runs]).sum(0)
    shape = (
        (num_classes, num_classes) if groups is None else (num_groups, num_classes, num_classes)
    )
    cells = labels if groups is None else groups * num_classes + labels
    return (cells * num_classes + runs)[runs >= 0].bincount(minlength=math.prod(shape)).view(shape)


def _with_groups(
    scores: Scores, objective: Objective, tally: Tally, names: tuple[str, ...]
) -> Scores:
    """Add the scores within each of the user's groups, to scores whose ``confusion`` is still G by K by K."""
    counts, overlap = scores.confusion, objective._classes.overlap
    tally = tally.by_group(overlap)
    return replace(
        scores,
        confusion=counts.sum(0),
        group_names=overlap.names if overlap else names,
        _cells=overlap.add_up(counts, 0) if overlap else counts,
        _group_values=tuple(
            _group_value(objective, tally.group(g)) for g in range(len(tally.support))
        ),
        _combinations=(names, counts) if overlap else None,
    )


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
