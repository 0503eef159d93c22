"""Joining an objective with the data that it is to score."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from lightning_fax._data.counts import Counts
from lightning_fax._data.design_effects import largest_effects
from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import Task
from lightning_fax.objectives._base import BoundObjective, ObjectiveLike
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._multilabel import check_task


def bind(
    objective: ObjectiveLike | BoundObjective | None,
    data: Targets | Counts | None = None,
    *,
    train_counts: Tensor | Iterable[int] | None = None,
    picked: bool = False,
) -> BoundObjective:
    """Return an objective with the facts of some data. One that is bound already keeps the facts that are not given.

    Args:
        objective: An objective in any form, or None for the default of the data's task.
        data: The rows or the counts that will be scored.
        train_counts: Each class's number of training samples.
        picked: Whether methods will be tuned on these rows and the best picked. A ``confidence`` then allows for that,
            and for the rows that belong together. Both outlast a later ``bind``, so that a search on some of the rows
            and the scores of those rows agree.

    Raises:
        UsageError: If the objective needs groups or a confusion matrix, and the data has none.
    """
    if objective is None and data is not None:
        objective = data.task.default_objective
    if not isinstance(objective, BoundObjective):
        objective = BoundObjective(as_objective(objective))
    if data is not None:
        objective = for_task(objective, data.task, data.groups)
        objective.check_groups(data.groups is not None)

    facts = objective.facts.told(train_counts)
    if picked:
        facts = replace(facts, picked=True)
    if isinstance(data, Counts):
        facts = facts.told(sample_size=data.task.tally(data.confusion).rows)
    if isinstance(data, Targets):
        facts = facts.told(sample_size=len(data))
        if picked:
            facts = replace(facts, design_effects=largest_effects(data))
    return BoundObjective(objective.objective, facts)


def for_task(bound: BoundObjective, task: Task, groups: Groups | None) -> BoundObjective:
    """Return the objective for this task and these groups. It keeps its names where they have none."""
    check_task(bound, task)
    facts = replace(bound.facts, task=task, groups=groups and groups.with_rows([]))
    return BoundObjective(bound.objective, facts.filled_from(bound.facts))
