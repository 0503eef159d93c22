"""An objective under floors, and the names that objectives go by."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, choice
from lightning_fax.objectives import _scores
from lightning_fax.objectives._base import (
    FloorCheck,
    FunctionObjective,
    Objective,
    VectorizedObjective,
    bind_nested,
)
from lightning_fax.objectives._confidence import Measured, tails
from lightning_fax.objectives._floors import CoverageAtLeast, Floor

_ONSET = 0.01  # the shortfall over which a floor's multiplier rises from 0 towards 1 / _ONSET


class ObjectiveWrapper(VectorizedObjective):
    """An objective that takes its value from another."""

    @property
    @abstractmethod
    def _wrapped(self) -> Objective: ...

    @property
    def _inner(self) -> Objective:
        return bind_nested(self._wrapped, self._classes)

    @property
    def needs_groups(self) -> bool:
        return self._wrapped.needs_groups

    @property
    def _title(self) -> str:
        return self._inner._title

    def _scores_group(self, group: Tally) -> bool:
        return self._inner._scores_group(group)

    def _minimum_over(self, tally: Tally) -> tuple[Tensor, Tensor] | None:
        return None if self._overrides("__call__") else self._inner._minimum_over(tally)


class Constrained(ObjectiveWrapper):
    """Maximise one objective while every constraint is met.

    The value is that of ``maximize``. The violation is the sum of the amounts by which constraints are not met, and
    results are ranked by the least violation first.

    Args:
        maximize: An objective, its name or a function of the confusion matrix.
        subject_to: The constraints. After ``compare``, those that have a ``confidence`` all hold together with it.

    Raises:
        ValueError: If ``subject_to`` is empty or holds something else than constraints.

    Examples:
        >>> from lightning_fax.objectives import RecallAtLeast
        >>> objective = Constrained("accuracy", [RecallAtLeast(0.9, classes=1)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.4000)
    """

    def __init__(
        self, maximize: Objective | Callable[..., Any] | str, subject_to: Sequence[Floor]
    ) -> None:
        self.maximize = as_objective(maximize)
        self.subject_to = (subject_to,) if isinstance(subject_to, Floor) else tuple(subject_to)
        if not self.subject_to or not all(isinstance(floor, Floor) for floor in self.subject_to):
            raise UsageError(
                f"`subject_to` must list one or more requirements, such as `RecallAtLeast(0.9)`, but is {subject_to!r}."
            )

    @property
    def needs_groups(self) -> bool:
        return super().needs_groups or any(floor._needs_groups for floor in self.subject_to)

    @property
    def _wrapped(self) -> Objective:
        return self.maximize

    @property
    def _reads_matrices(self) -> bool:
        floors = any(floor._reads_matrices for floor in self.subject_to)
        return super()._reads_matrices or self.maximize._reads_matrices or floors

    @property
    def _has_floors(self) -> bool:
        return True

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return self._inner._on_tally("__call__", tally)

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        steps = self._excess(tally).clamp_min(0) / -_ONSET
        return self._inner._on_tally("surrogate", tally) + (steps - steps.expm1()).sum(-1)

    def _vectorized_violation(self, tally: Tally) -> Tensor:
        return self._inner._on_tally("violation", tally) + self._excess(tally).clamp_min(0).sum(-1)

    def _relaxed(self, tally: Tally) -> tuple[Tensor, Tensor]:
        surrogate, excess = self._inner._relaxed(tally)
        return surrogate, torch.cat([excess, self._excess(tally)])

    def _measured(self, tally: Tally) -> list[tuple[Measured, float]]:
        """Return what each constraint measures, with the chance of an error that each of its bounds may have."""
        measured = [floor._measure(tally, self._classes) for floor in self.subject_to]
        return list(zip(measured, tails(measured, self._classes), strict=True))

    def _excess(self, tally: Tally) -> Tensor:
        return torch.cat([part.excess(tail) for part, tail in self._measured(tally)], -1)

    def _floor_checks(self, tally: Tally) -> list[FloorCheck]:
        own = (
            part.checks(tail, self._classes.sample_size) for part, tail in self._measured(tally)
        )
        return [*self._inner._floor_checks(tally), *(check for checks in own for check in checks)]


def as_objective(objective: Any) -> Objective:
    """Return the ``Objective`` that a name or a plain function stands for."""
    if isinstance(objective, Objective):
        return objective
    if isinstance(objective, str):
        return NAMED[choice("objective", objective, NAMED)]()
    if isinstance(objective, type) or not callable(objective):
        raise UsageError(
            f"An objective is a name, an instance such as `MinRecall()`, or a function, but got {objective!r}. A "
            "requirement goes inside `Constrained(maximize, subject_to=[...])`."
        )
    if not _takes_one_argument(objective):
        raise UsageError(
            "An objective's function takes one argument, the K by K joint confusion matrix, and gives one number. "
            f"{getattr(objective, '__name__', objective)} takes {inspect.signature(objective)}."
        )
    return FunctionObjective(objective)


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except ValueError:  # some built-in functions do not say
        return True
    except TypeError:
        return False
    return True


NAMED: dict[str, Callable[[], Objective]] = {
    "mean_recall": _scores.MeanRecall,
    "min_recall": _scores.MinRecall,
    "hmean_recall": _scores.HMeanRecall,
    "gmean_recall": _scores.GMeanRecall,
    "min_head_tail_recall": _scores.MinHeadTailRecall,
    "min_coverage": _scores.MinCoverage,
    "mean_recall_coverage": lambda: Constrained("mean_recall", [CoverageAtLeast()]),
    "hmean_recall_coverage": lambda: Constrained("hmean_recall", [CoverageAtLeast()]),
    "mean_recall_head_tail_coverage": lambda: Constrained(
        "mean_recall", [CoverageAtLeast(head_tail=True)]
    ),
    "hmean_recall_head_tail_coverage": lambda: Constrained(
        "hmean_recall", [CoverageAtLeast(head_tail=True)]
    ),
    "accuracy": _scores.Accuracy,
    "macro_f1": _scores.MacroFBeta,
    "micro_f1": _scores.MicroF1,
    "worst_group": _scores.WorstGroup,
}
