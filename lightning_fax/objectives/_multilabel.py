"""Objectives with several labels a sample: which ones apply, and what each label's threshold adds to them."""

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._bounds import ValueBound
from lightning_fax.objectives._constrained import Constrained
from lightning_fax.objectives._floors import CoverageAtLeast, Floor
from lightning_fax.objectives._prior import AtPrior
from lightning_fax.objectives._scores import Accuracy, MicroF1, MinCoverage, _ClassMean


class _Default(str):
    """A default name, which can be told from the same name as a user gives it."""

    __slots__ = ()


DEFAULT_OBJECTIVE = _Default("mean_recall")
DEFAULT_FOR_MULTILABEL = "macro_f1"  # mean recall would be highest if every sample got every label


def check_multilabel(part: Objective | Floor) -> None:
    """Refuse, by name, an objective or a constraint that has no meaning with several labels a sample."""
    if isinstance(part, Constrained):
        check_multilabel(part.maximize)
        for floor in part.subject_to:
            check_multilabel(floor)
    elif isinstance(part, ValueBound):
        check_multilabel(part.objective)
    elif isinstance(part, AtPrior | MinCoverage | CoverageAtLeast) or part._reads_matrices:
        name = (
            part._title
            if isinstance(part, Objective) and hasattr(part, "function")
            else type(part).__name__
        )
        raise UsageError(
            f"`{name}` needs a confusion matrix of one class a sample, and this data has several labels a sample. Use "
            "macro_f1, micro_f1, F-beta, recall or precision, with requirements on those."
        )


def label_merit(objective: Objective, tally: Tally) -> tuple[Tensor, list[int] | slice]:
    """Return T by L merits of each label at T thresholds, and the labels that the objective is about.

    The objective is highest where each of those labels has its highest merit.
    """
    tally = tally.pooled()
    if isinstance(objective, Constrained):
        return label_merit(objective._inner, tally)
    if isinstance(objective, _ClassMean):
        return objective._rate(tally)[0][:, 0], objective._chosen(tally)
    if isinstance(
        objective, Accuracy | MicroF1
    ):  # a tag pays if its chance is above 1/2, or above half the best F1
        price = (
            1 if isinstance(objective, Accuracy) else objective._on_tally("__call__", tally).max()
        )
        return (2 * tally.hits - price * tally.predicted)[:, 0], slice(None)
    return tally.recall[:, 0], slice(None)  # all others rise with each label's recall


def label_violation(objective: Objective, tally: Tally) -> Tensor:
    """Return by how much each label misses the requirements that concern it alone, at T thresholds.

    The result is 2 by T by L: first for the observed values, and then with any ``confidence``.
    """
    if not isinstance(objective, Constrained):
        return tally.hits.new_zeros(2, len(tally.hits), tally.size)
    total = label_violation(objective._inner, tally)
    for part, tail in objective._measured(tally):
        if part.labels is not None:
            excess = torch.stack([part._replace(confidence=None).excess(tail), part.excess(tail)])
            total.index_add_(2, part.labels, excess.clamp_min(0))
    return total
