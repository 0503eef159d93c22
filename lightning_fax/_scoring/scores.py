"""What a classifier scored on one data set."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.task import Task
from lightning_fax._scoring.details import ScoreDetails
from lightning_fax._stored import migrated, stamped
from lightning_fax._util.rates import wilson
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE, FloorCheck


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
    _: KW_ONLY
    group_names: tuple[str, ...] | None = field(default=None, repr=False)
    details: ScoreDetails = field(default=None, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.details is None:
            task = _task_of(self.confusion, self.class_names)
            object.__setattr__(self, "details", ScoreDetails(task, self.confusion))

    @property
    def counts(self) -> Tensor:
        """G by K by K counts (group, true, predicted) where the data has groups, and else ``confusion``.

        Where groups overlap, a row is counted in each of its groups.
        """
        by_group = self.details.group_counts
        return self.confusion if by_group is None else by_group

    @property
    def groups(self) -> dict[str, "Scores"]:
        """The scores within each group that has samples, without constraints. An undefined value is NaN."""
        details = self.details
        effects = details.design_effects
        groups = {}
        for g, name in enumerate(self.group_names or ()):
            if self.counts[g].any():
                own = ScoreDetails(
                    details.task,
                    self.counts[g],
                    design_effects=None if effects is None else effects[:, g + 1, None],
                    runs=details.runs,
                )
                groups[name] = scores_from(own, self.objective, details.group_values[g])
        return groups

    @property
    def multilabel(self) -> bool:
        """Whether a sample has several labels. Each label then stands in the place of a class."""
        return self.details.task.multilabel

    @property
    def support(self) -> Tensor:
        """Each class's number of samples. Several seeds that predict the same samples add none."""
        return self.details.support

    @property
    def accuracy(self) -> float:
        """The share of the samples that were predicted correctly, or with several labels a sample, of the labels."""
        return self.details.accuracy

    @property
    def recall(self) -> Tensor:
        """Each class's recall."""
        return self.details.recall

    @property
    def precision(self) -> Tensor:
        """Each class's precision."""
        return self.details.precision

    @property
    def f1(self) -> Tensor:
        """Each class's F1 score. It is NaN for a class that neither occurs nor is predicted."""
        return self.details.f1

    @property
    def interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each recall."""
        return wilson(self.recall.nan_to_num(), self.details.samples, DEFAULT_CONFIDENCE)

    @property
    def precision_interval(self) -> Tensor:
        """K by 2: the 95% Wilson interval of each precision."""
        trials = self.details.whole.predicted[0] / self.details.effects[1, 0]
        return wilson(self.precision.nan_to_num(), trials, DEFAULT_CONFIDENCE)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON. NaN becomes None."""
        state = {
            key: value.tolist() if isinstance(value, Tensor) else value
            for key, value in self.__getstate__().items()
        }
        state["value"] = _or_none(self.value)

        # The rest follows from the state, and is for readers who have only the file.
        task = self.details.task
        state["accuracy"] = self.accuracy
        state |= task.choose(one_class={}, tags={"multilabel": True}) | self.details.label_means
        for stored, check in zip(state["constraints"], self.constraints, strict=True):
            for name in ("met", "subject", "bound", "verdict"):
                stored[name] = getattr(check, name)
        state["groups"] = {name: scores.to_dict() for name, scores in self.groups.items()}
        state["cells"] = [vars(cell) for cell in self.details.cells()]
        for name in ["recall", "precision", *task.choose(one_class=[], tags=["f1"])]:
            state[name] = list(map(_or_none, getattr(self, name).tolist()))
        for name in ("support", "interval", "precision_interval"):
            state[name] = getattr(self, name).tolist()
        return state

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Scores":
        """Open what ``to_dict`` returned, in this release or an earlier one.

        Raises:
            ValueError: If a later release wrote it.
        """
        state = migrated("Scores", stored)
        confusion = torch.as_tensor(state["confusion"]).cpu()
        counts = state["combination_counts" if state["combinations"] else "group_counts"]
        keys = state["combinations"] or state["group_names"]
        effects = state["design_effects"]
        details = ScoreDetails(
            _task_of(confusion, state["class_names"]),
            confusion if counts is None else torch.as_tensor(counts).cpu(),
            None if counts is None else Groups.from_keys(keys),
            tuple(map(_or_nan, state["group_values"])),
            None if effects is None else torch.as_tensor(effects, dtype=torch.float64).cpu(),
            state["runs"],
            state["held_out"] and HeldOut(**state["held_out"]),
        )
        checks = tuple(map(_opened_check, state["constraints"]))
        value = _or_nan(state["value"])
        return scores_from(details, state["objective"], value, state["violation"], checks)

    def __getstate__(self) -> dict[str, Any]:
        details = self.details
        groups = details.groups
        combinations = None
        if groups is not None and groups.members is not None:
            combinations = [list(key) for key in groups.keys]
        checks = [
            asdict(check) | {"interval": check.interval and list(check.interval)}
            for check in self.constraints
        ]
        state = {
            "objective": self.objective,
            "value": self.value,
            "violation": self.violation,
            "confusion": self.confusion,
            "class_names": self.class_names and list(self.class_names),
            "constraints": checks,
            "group_names": self.group_names and list(self.group_names),
            "group_counts": details.group_counts,
            "group_values": list(map(_or_none, details.group_values)),
            "design_effects": details.design_effects,
            "runs": details.runs,
            "held_out": details.held_out and details.held_out.to_dict(),
            "combinations": combinations,
            "combination_counts": combinations and details.counts,
        }
        return stamped(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_dict(state)))

    def __eq__(self, other: object) -> bool:
        # Equal counts are equal scores, whatever is known of where their rows came from.
        unknown = {"held_out": None}
        return isinstance(other, Scores) and self.to_dict() | unknown == other.to_dict() | unknown

    def __str__(self) -> str:
        from lightning_fax._render import scores

        held_out = self.details.held_out
        return "\n".join([scores.text(self), *(held_out.notes("scored") if held_out else ())])


def scores_from(
    details: ScoreDetails,
    objective: str,
    value: float,
    violation: float = 0.0,
    constraints: tuple[FloorCheck, ...] = (),
) -> Scores:
    """Return the ``Scores`` whose counts and names are those of ``details``."""
    return Scores(
        objective,
        value,
        violation,
        details.confusion,
        details.task.class_names,
        constraints,
        group_names=None if details.groups is None else details.groups.names,
        details=details,
    )


def _task_of(confusion: Tensor, class_names: tuple[str, ...] | None) -> Task:
    """Return the task that the shape of stored counts shows."""
    return Task.of(confusion.ndim == 3, len(confusion), class_names)


def _opened_check(stored: Mapping[str, Any]) -> FloorCheck:
    values = {entry.name: stored[entry.name] for entry in fields(FloorCheck)}
    values["interval"] = values["interval"] and tuple(values["interval"])
    return FloorCheck(**values)


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
