"""What a classifier scored, and what fine-tuning changed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core import rates as _rates
from lightning_fax._core.checks import UsageError, format_version
from lightning_fax._core.tables import plain, short_names, table
from lightning_fax.objectives._base import TOLERANCE, FloorCheck, Objective

_FORMAT_VERSION = 1
_CONFIDENCE = 0.95
_THIN = 50  # samples a class; below this, the interval of a recall can be wider than 27 points
_ROWS = 20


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
    """

    objective: str
    value: float
    violation: float
    confusion: Tensor = field(repr=False)
    class_names: tuple[str, ...] | None = field(default=None, repr=False)
    constraints: tuple[FloorCheck, ...] = field(default=(), repr=False)

    @property
    def support(self) -> Tensor:
        """Each class's number of samples."""
        return self.confusion.sum(1)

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
            "confusion": self.confusion.tolist(),
            **{name: [None if math.isnan(rate) else rate for rate in values] for name, values in rates.items()},
            **{name: getattr(self, name).tolist() for name in ("support", "interval", "precision_interval")},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Scores":
        """Open what ``to_dict`` returned, in this release or an earlier one."""
        format_version("Scores", stored, _FORMAT_VERSION)
        return cls(
            stored["objective"],
            stored["value"],
            stored["violation"],
            torch.as_tensor(stored["confusion"]).cpu(),
            None if stored["class_names"] is None else tuple(stored["class_names"]),
            tuple(FloorCheck(**check) for check in stored["constraints"]),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scores) and self.to_dict() == other.to_dict()

    def __str__(self) -> str:
        columns = {
            "recall": _numbers(self.recall),
            "95% interval": _intervals(self.interval),
            "precision": _numbers(self.precision),
            "95% interval ": _intervals(self.precision_interval),
        }
        return _page(f"{plain(self.objective, 60)}: {self.value:.4f}", self, columns)

    def _stored(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "objective": self.objective,
            "value": self.value,
            "violation": self.violation,
            "confusion": self.confusion,
            "class_names": None if self.class_names is None else list(self.class_names),
            "constraints": [asdict(check) for check in self.constraints],
        }

    def _name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    def _thin_support(self) -> str | None:
        thin = int((self.support < _THIN).sum())
        if not thin:
            return None
        return (
            f"Support is too thin to trust for {thin} of {len(self.support)} classes (under {_THIN} samples, as few "
            f"as {int(self.support.min())}). Go by the intervals, or add samples."
        )


@dataclass(frozen=True)
class Report:
    """A fine-tuning run, on its validation data. It prints as a before-and-after table.

    Attributes:
        start: The scores of round 0, before any step.
        best: The scores of the best round: least violation first, then highest value.
        best_round: Its number.
        values: Every round's value.
        violations: Every round's violation.
    """

    start: Scores
    best: Scores
    best_round: int
    values: tuple[float, ...]
    violations: tuple[float, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""
        return {**self._stored(), "start": self.start.to_dict(), "best": self.best.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Report":
        """Open what ``to_dict`` returned, in this release or an earlier one."""
        format_version("Report", stored, _FORMAT_VERSION)
        start, best = Scores.from_dict(stored["start"]), Scores.from_dict(stored["best"])
        return cls(start, best, stored["best_round"], tuple(stored["values"]), tuple(stored["violations"]))

    def __str__(self) -> str:
        title = (
            f"{plain(self.best.objective, 60)}: {self.start.value:.4f} -> {self.best.value:.4f} "
            f"(best round {self.best_round} of {len(self.values) - 1})"
        )
        columns = {
            "recall before": _numbers(self.start.recall),
            "after": _numbers(self.best.recall),
            "95% interval": _intervals(self.best.interval),
            "precision before": _numbers(self.start.precision),
            "after ": _numbers(self.best.precision),
        }
        return (
            f"{_page(title, self.best, columns)}\n"
            "The best round was chosen on this validation data, so its scores are optimistic. Score it on test data."
        )

    def _stored(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "start": self.start._stored(),
            "best": self.best._stored(),
            "best_round": self.best_round,
            "values": list(self.values),
            "violations": list(self.violations),
            "chosen_on_this_data": True,
        }


def score(objective: Objective, confusion: Tensor) -> Scores:
    """Return the scores of a matrix of counts."""
    total, names = int(confusion.sum()), objective._classes.names
    if total == 0:
        raise UsageError("There is nothing to score: the loader gave no samples.")
    if names is not None and len(names) != len(confusion):
        raise UsageError(f"There are {len(names)} class names for {len(confusion)} classes. Give one for each.")
    objective, joint = objective.bind(sample_size=total), confusion.double() / total
    with torch.no_grad():
        value, violation = (_one_number(objective, part(joint)) for part in (objective, objective.violation))
        checks = tuple(objective._floor_checks(joint))
    return Scores(objective._title, value, violation if violation >= TOLERANCE else 0.0, confusion, names, checks)


def _one_number(objective: Objective, result: Any) -> float:
    tensor = torch.as_tensor(math.nan if result is None else result, dtype=torch.float64)
    if tensor.numel() != 1 or not tensor.isfinite():
        raise UsageError(
            f"The objective ({objective._title}) must give one finite number, not NaN, but gave {result}. Guard its "
            "divisions and logarithms against a class with no samples, no predictions or zero recall."
        )
    return float(tensor)


def _page(title: str, scores: Scores, columns: Mapping[str, Sequence[str]]) -> str:
    size, support = len(scores.confusion), scores.support.tolist()
    shown = range(size) if size <= _ROWS else scores.recall.nan_to_num(2).argsort(stable=True)[:_ROWS].tolist()
    names = short_names([scores._name(k) for k in range(len(support))], 28)
    rows = [[names[k], *(column[k] for column in columns.values()), str(support[k])] for k in shown]
    lines = [title, table(["class", *columns, "support"], rows)]
    if size > _ROWS:
        lines.append(f"These are the {_ROWS} lowest recalls of {size} classes; `to_dict()` has them all.")
    lines.append(
        f"mean recall {scores.recall.nanmean():.3f}, min recall {scores.recall.nan_to_num(1).min():.3f}, "
        f"accuracy {scores.confusion.trace() / sum(support):.3f}"
    )
    if scores.constraints:
        lines.append(_constraint_table(scores.constraints))
    if thin := scores._thin_support():
        lines.append(f"Warning: {thin}")
    return "\n".join(lines)


def _constraint_table(checks: Sequence[FloorCheck]) -> str:
    tightest = sorted(checks, key=lambda check: check.value - check.floor)[:_ROWS]
    rows = [[c.name, f"{c.value:.4f}", f"{c.floor:.4f}", "met" if c.met else "BROKEN"] for c in tightest]
    text = table(["constraint", "value", "floor", "state"], rows)
    if len(checks) > _ROWS:
        text += f"\nThese are the {_ROWS} tightest of {len(checks)}; {sum(not c.met for c in checks)} are broken."
    return text


def _numbers(values: Tensor) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.3f}" for value in values.tolist()]


def _intervals(bounds: Tensor) -> list[str]:
    return [f"{low:.2f} to {high:.2f}" for low, high in bounds.tolist()]
