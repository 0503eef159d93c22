"""An objective under constraints, and the names that objectives go by."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, choice
from lightning_fax.objectives import _scores
from lightning_fax.objectives._base import (
    BoundObjective,
    FunctionObjective,
    Objective,
    ObjectiveLike,
    ObjectiveWrapper,
)
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE
from lightning_fax.objectives._facts import Facts
from lightning_fax.objectives._floors import CoverageAtLeast
from lightning_fax.objectives._parts import Floor, Measured

_ONSET = 0.01  # the shortfall over which a floor's multiplier rises from 0 towards 1 / _ONSET

# The best of several tuned methods misses its bound more often than a single one, so they share
# the chance of an error. Offsets on the model's own logits get most of it, which keeps them near
# the best that a single threshold can do. New heads are much alike, and share the rest.
_SHARE_OF_OFFSETS = 0.8
_SHARE_OF_NEW_HEADS = 0.25
# Many offsets can fit a value that spans classes, so that value is judged on rows that they have
# not seen. The search aims further, or it would fall short there half the time.
_AIM_FURTHER = 20


class Constrained(ObjectiveWrapper):
    """Maximise one objective while every constraint is met.

    The value is that of ``maximize``. The violation is the sum of the amounts by which constraints are not met, and
    results are ranked by the least violation first.

    Args:
        maximize: An objective, its name or a function of the confusion matrix.
        subject_to: The constraints. After tuning, they all hold together with their ``confidence``. A confusion
            matrix does not show its number of samples, so ``violation`` adds margins only after ``bind``.

    Raises:
        ValueError: If ``subject_to`` is empty or holds something else than constraints.

    Examples:
        >>> from lightning_fax.objectives import RecallAtLeast
        >>> objective = Constrained("accuracy", [RecallAtLeast(0.9, classes=1)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.4000)
    """

    def __init__(self, maximize: ObjectiveLike, subject_to: Sequence[Floor]) -> None:
        self.maximize = as_objective(maximize)
        self.subject_to = (subject_to,) if isinstance(subject_to, Floor) else tuple(subject_to)
        if not self.subject_to or not all(isinstance(floor, Floor) for floor in self.subject_to):
            raise UsageError(
                "`subject_to` must list one or more requirements, such as `RecallAtLeast(0.9)`, "
                f"but is {subject_to!r}."
            )

    @property
    def wrapped(self) -> Objective:
        return self.maximize

    @property
    def nested_parts(self) -> list[Any]:
        return [self.maximize, *self.subject_to]

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        steps = self._shortfalls(tally, facts) / -_ONSET
        return super().surrogate_of(tally, facts) + (steps - steps.expm1()).sum(-1)

    def violation_of(self, tally: Tally, facts: Facts) -> Tensor:
        return super().violation_of(tally, facts) + self._shortfalls(tally, facts).sum(-1)

    def measured_of(self, tally: Tally, facts: Facts) -> list[Measured]:
        return super().measured_of(tally, facts) + self._measure(tally, facts)

    def _shortfalls(self, tally: Tally, facts: Facts) -> Tensor:
        return torch.cat([part.excess() for part in self._measure(tally, facts)], -1).clamp_min(0)

    def _measure(self, tally: Tally, facts: Facts) -> list[Measured]:
        """Return what each constraint measures, with a chance of an error so small that all bounds hold together.

        A fixed classifier needs no correction: to pass while one requirement is false, it must pass that one's bound.
        Tuning leaves every bound only just met, so their chances add up, and the allowance is divided among them
        (Bonferroni). A constraint that asked for no confidence is reported as if all had asked for the default.
        """
        parts = [floor.measure(tally, facts) for floor in self.subject_to]
        if facts.sample_size is None or not facts.with_margins:
            parts = [replace(part, confidence=None) for part in parts]
        every = sum(len(part.levels) for part in parts)
        asked = sum(len(part.levels) for part in parts if part.confidence)
        has_many_offsets = facts.task.choose(one_class=tally.size > 2, tags=tally.size > 1)
        measured = []
        for part in parts:
            tail = (1 - (part.confidence or DEFAULT_CONFIDENCE)) / part.caution
            if facts.picked:
                tail *= _SHARE_OF_NEW_HEADS if facts.refitted else _SHARE_OF_OFFSETS
                tail /= max(asked if part.confidence else every, 1)
            if facts.in_search and part.labels is None and has_many_offsets:
                tail /= _AIM_FURTHER
            measured.append(replace(part, tail=tail))
        return measured


def largest_multiplier(objective: BoundObjective, tally: Tally) -> float:
    """Return the largest weight that the surrogate's gradient gives a constraint, which is 0 if all are met."""
    shortfalls = [float(part.excess().max()) for part in objective.measured(tally)]
    return -math.expm1(-max([0.0, *shortfalls]) / _ONSET) / _ONSET


def as_objective(objective: Any) -> Objective:
    """Return the ``Objective`` that a name or a plain function stands for."""
    if isinstance(objective, Objective):
        return objective
    if isinstance(objective, str):
        return NAMED[choice("objective", objective, NAMED)]()
    if isinstance(objective, type) or not callable(objective):
        raise UsageError(
            "An objective is a name, an instance such as `MinRecall()`, or a function, but got "
            f"{objective!r}. A requirement goes inside `Constrained(maximize, subject_to=[...])`."
        )
    if not _takes_one_argument(objective):
        raise UsageError(
            "An objective's function takes one argument, the K by K joint confusion matrix, and "
            f"gives one number. {getattr(objective, '__name__', objective)} takes "
            f"{inspect.signature(objective)}."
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


def _with_coverage(name: str, head_tail: bool = False) -> Callable[[], Objective]:
    return lambda: Constrained(name, [CoverageAtLeast(head_tail=head_tail, confidence=None)])


NAMED: dict[str, Callable[[], Objective]] = {
    "mean_recall": _scores.MeanRecall,
    "min_recall": _scores.MinRecall,
    "hmean_recall": _scores.HMeanRecall,
    "gmean_recall": _scores.GMeanRecall,
    "min_head_tail_recall": _scores.MinHeadTailRecall,
    "min_coverage": _scores.MinCoverage,
    "mean_recall_coverage": _with_coverage("mean_recall"),
    "hmean_recall_coverage": _with_coverage("hmean_recall"),
    "mean_recall_head_tail_coverage": _with_coverage("mean_recall", head_tail=True),
    "hmean_recall_head_tail_coverage": _with_coverage("hmean_recall", head_tail=True),
    "accuracy": _scores.Accuracy,
    "macro_f1": _scores.MacroFBeta,
    "micro_f1": _scores.MicroF1,
    "worst_group": _scores.WorstGroup,
}
