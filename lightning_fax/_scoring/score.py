"""Scoring predictions, or their counts, by an objective."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.counts import Counts
from lightning_fax._data.design_effects import largest_effects, observed_effects
from lightning_fax._data.groups import Groups, describe
from lightning_fax._data.tally import Tally
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import Task
from lightning_fax._scoring.details import ScoreDetails
from lightning_fax._scoring.scores import Scores, scores_from
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import for_task
from lightning_fax.objectives._bounds import ValueBound
from lightning_fax.objectives._checks import TOLERANCE


def score(
    bound: BoundObjective, targets: Targets, predicted: Tensor, *, test: bool = False
) -> Scores:
    """Return the scores of a prediction for each row.

    Args:
        bound: The objective.
        targets: The rows' labels, groups and units.
        predicted: Their predictions, or runs by rows where several seeds predicted them. A prediction of -1 marks a
            row that was referred to a person, and does not count.
        test: Whether this is test data. Requirements are then judged by their observed values, and what the objective
            knows of the rows that it was tuned on is dropped.
    """
    runs = targets.as_runs(predicted)
    decided = targets.task.is_decided(runs).any(0)
    if not decided.all():
        targets = targets[decided]
        runs = runs[:, decided]
    if len(targets) and (test or not bound.facts.picked):
        bound = bound.with_facts(design_effects=largest_effects(targets), picked=False)
    if test:
        bound = bound.with_facts(with_margins=False)  # they were for the tuning
    scores = score_table(bound, targets.task, targets.count(runs), targets.groups, len(runs))
    if targets.units is not None:
        effects = torch.stack([observed_effects(targets, run.clamp_min(0)) for run in runs]).sum(0)
        scores = replace(scores, details=replace(scores.details, design_effects=effects))
    if test:
        checks = tuple(check.as_test_data() for check in scores.constraints)
        scores = replace(scores, constraints=checks)
    return scores


def score_counts(bound: BoundObjective, counts: Counts) -> Scores:
    """Return the scores of a pass whose rows were not kept."""
    return score_table(bound, counts.task, counts.confusion, counts.groups)


@torch.no_grad()
def score_table(
    bound: BoundObjective, task: Task, table: Tensor, groups: Groups | None = None, runs: int = 1
) -> Scores:
    """Return the scores of what ``Task.count`` gave.

    Args:
        bound: The objective.
        task: The task of the counts.
        table: The counts, with a first dimension for the groups if there are any.
        groups: Those groups. By default, the objective names them, or else they are numbered.
        runs: The number of seeds whose predictions of the same rows are added up in the table.
    """
    counted = task.tally(table)
    rows = counted.rows
    if rows == 0:
        raise UsageError("There is nothing to score: the loader gave no samples.")
    has_groups = table.ndim > task.count_dims
    bound = for_task(bound, task, groups).with_facts(sample_size=max(rows // runs, 1))
    bound.check_groups(has_groups)
    if counted.known is not None and counted.known.equal(counted.support):
        raise UsageError(
            "No label is ever 0. Write 0 where a sample lacks a label, since -1 and NaN mean "
            "unknown."
        )

    # The interval of a value needs the matrices, even if no `confidence` was asked for.
    bounds_a_value = any(isinstance(floor, ValueBound) for floor in bound.constraints)
    tally = counted.shares(keep_matrices=bound.reads_matrices or bounds_a_value)
    scoped = bound.scope(tally)
    value = _finite(bound, bound.value(scoped))
    violation = _finite(bound, bound.violation(scoped))
    checks = tuple(bound.checks(scoped))

    details = ScoreDetails(bound.facts.task, table, runs=runs)
    if has_groups:
        groups = _named_groups(bound, len(table))
        values = _group_values(bound, tally.by_group(groups))
        details = replace(details, groups=groups, group_values=values)
    if runs > 1:
        details = replace(details, design_effects=details.effects * runs)
    return scores_from(details, bound.title, value, _beyond_rounding(violation), checks)


def _named_groups(bound: BoundObjective, size: int) -> Groups:
    groups = bound.facts.groups or Groups.from_keys(map(str, range(size)))
    if groups.size != size or len(set(groups.keys)) != size:
        names = join_truncated([describe(key) for key in groups.keys])
        raise UsageError(
            f"There are {size} groups, with the names {names}. Give each a name of its own."
        )
    return groups


def _group_values(bound: BoundObjective, tally: Tally) -> tuple[float, ...]:
    """Return the objective's value within each group, or NaN where it has none."""
    values = []
    for group in map(tally.group, range(len(tally.support))):
        has_value = group.support.any() and bound.applies_to(group)
        value = float(bound.value(group)) if has_value else math.nan
        values.append(value if math.isfinite(value) else math.nan)
    return tuple(values)


def _beyond_rounding(violation: float) -> float:
    return violation if violation >= TOLERANCE else 0.0


def _finite(bound: BoundObjective, result: Tensor) -> float:
    if not result.isfinite():
        raise UsageError(
            f"The objective ({bound.title}) must give one finite number, not NaN, but gave "
            f"{result}. Guard its divisions and logarithms against a class with no samples, no "
            "predictions or zero recall."
        )
    return float(result)
