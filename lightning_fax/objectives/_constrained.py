"""An objective under floors, and the names that objectives go by."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError, choice
from lightning_fax.objectives import _scores
from lightning_fax.objectives._base import FloorCheck, FunctionObjective, Objective
from lightning_fax.objectives._floors import CoverageAtLeast, Floor, Measured

_ONSET = 0.01  # the shortfall over which a floor's multiplier rises from 0 towards 1 / _ONSET


class Constrained(Objective):
    """Maximise one objective while every floor holds.

    The value is that of ``maximize``, and the violation is the sum of the shortfalls.

    >>> from lightning_fax.objectives import RecallAtLeast
    >>> objective = Constrained("accuracy", subject_to=[RecallAtLeast(0.9, classes=[1])])
    >>> objective.violation(torch.tensor([[0.5, 0.0], [0.1, 0.4]]))
    tensor(0.1000)

    Args:
        maximize: An objective, its name or a function.
        subject_to: The floors.
    """

    def __init__(self, maximize: Objective | Callable[..., Any] | str, subject_to: Sequence[Floor]) -> None:
        self.maximize = as_objective(maximize)
        self.subject_to = (subject_to,) if isinstance(subject_to, Floor) else tuple(subject_to)
        if not self.subject_to or not all(isinstance(floor, Floor) for floor in self.subject_to):
            raise UsageError(
                f"`subject_to` must list one or more floors, such as `RecallAtLeast(0.9)`, but is {subject_to!r}."
            )

    def __call__(self, confusion: Tensor) -> Tensor:
        return self._inner(confusion)

    def surrogate(self, confusion: Tensor) -> Tensor:
        steps = self._shortfalls(confusion) / -_ONSET
        return self._inner.surrogate(confusion) + (steps - steps.expm1()).sum()

    def violation(self, confusion: Tensor) -> Tensor:
        return self._inner.violation(confusion) + self._shortfalls(confusion).sum()

    @property
    def _inner(self) -> Objective:
        known = self._classes
        return self.maximize.bind(known.train_counts, known.names, sample_size=known.sample_size)

    @property
    def _title(self) -> str:
        return self.maximize._title

    def _measured(self, confusion: Tensor) -> list[Measured]:
        return [floor._measure(confusion, self._classes) for floor in self.subject_to]

    def _shortfalls(self, confusion: Tensor) -> Tensor:
        return torch.cat([(part.floors - part.values).clamp_min(0) for part in self._measured(confusion)])

    def _floor_checks(self, confusion: Tensor) -> list[FloorCheck]:
        rows = (zip(m.names, m.values.tolist(), m.floors.tolist(), strict=True) for m in self._measured(confusion))
        return self._inner._floor_checks(confusion) + [FloorCheck(*row) for part in rows for row in part]


def as_objective(objective: Any) -> Objective:
    """Return the ``Objective`` that a name or a plain function stands for."""
    if isinstance(objective, Objective):
        return objective
    if isinstance(objective, str):
        return NAMED[choice("objective", objective, NAMED)]()
    if isinstance(objective, type) or not callable(objective):
        raise UsageError(
            f"An objective is a name, an instance such as `MinRecall()`, or a function, but got {objective!r}. "
            "A floor goes inside `Constrained(maximize, subject_to=[...])`."
        )
    return FunctionObjective(objective)


NAMED: dict[str, Callable[[], Objective]] = {
    "mean_recall": _scores.MeanRecall,
    "min_recall": _scores.MinRecall,
    "hmean_recall": _scores.HMeanRecall,
    "gmean_recall": _scores.GMeanRecall,
    "min_head_tail_recall": _scores.MinHeadTailRecall,
    "min_coverage": _scores.MinCoverage,
    "mean_recall_coverage": lambda: Constrained("mean_recall", [CoverageAtLeast()]),
    "hmean_recall_coverage": lambda: Constrained("hmean_recall", [CoverageAtLeast()]),
    "mean_recall_head_tail_coverage": lambda: Constrained("mean_recall", [CoverageAtLeast(head_tail=True)]),
    "hmean_recall_head_tail_coverage": lambda: Constrained("hmean_recall", [CoverageAtLeast(head_tail=True)]),
    "accuracy": _scores.Accuracy,
    "macro_f1": _scores.MacroFBeta,
}
