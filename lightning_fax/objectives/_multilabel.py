"""Objectives with several labels a sample: which ones apply, and what each label's threshold adds to them."""

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._data.task import Tags, Task
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import (
    BoundObjective,
    FunctionObjective,
    Objective,
    takes_matrices,
)
from lightning_fax.objectives._floors import CoverageAtLeast
from lightning_fax.objectives._parts import parts_of
from lightning_fax.objectives._scores import Accuracy, ClassMean, MicroF1, MinCoverage


def check_task(bound: BoundObjective, task: Task) -> None:
    """Refuse, by name, an objective or a constraint that has no meaning with several labels a sample."""
    if not isinstance(task, Tags):
        return
    for part in parts_of(bound.objective):
        is_coverage = isinstance(part, MinCoverage | CoverageAtLeast)
        if is_coverage or (isinstance(part, Objective) and takes_matrices(part)):
            name = type(part).__name__
            if isinstance(part, FunctionObjective):
                name = part.title_for(bound.facts)
            raise UsageError(
                f"`{name}` needs a confusion matrix of one class a sample, and this data has "
                "several labels a sample. Use macro_f1, micro_f1, F-beta, recall or precision, "
                "with requirements on those."
            )


def label_merit(bound: BoundObjective, tally: Tally) -> tuple[Tensor, list[int] | slice]:
    """Return T by L merits of each label at T thresholds, and the labels that the objective is about.

    The objective is highest where each of those labels has its highest merit.
    """
    bound, tally = bound.innermost(tally.pooled())
    objective = bound.built_in
    if isinstance(objective, ClassMean):
        rates, _ = objective.rates_of(tally)
        return rates[:, 0], objective.chosen_of(tally, bound.facts)
    if isinstance(objective, Accuracy | MicroF1):
        # Giving a label pays if its chance is above 1/2, or for F1 above half the best score.
        price = 1 if isinstance(objective, Accuracy) else bound.value(tally).max()
        return (2 * tally.hits - price * tally.predicted)[:, 0], slice(None)
    return tally.recall[:, 0], slice(None)  # all others rise with each label's recall


def label_violation(bound: BoundObjective, tally: Tally) -> Tensor:
    """Return by how much each label misses the requirements that concern it alone, at T thresholds.

    The result is 2 by T by L: first for the observed values, and then with any ``confidence``.
    """
    total = tally.hits.new_zeros(2, len(tally.hits), tally.size)
    for part in bound.measured(tally):
        if part.labels is not None:
            excess = torch.stack([part.observed_excess(), part.excess()])
            total.index_add_(2, part.labels, excess.clamp_min(0))
    return total
